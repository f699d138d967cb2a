"""Exit with one line if this machine cannot build the environment. Any Python 3 can parse this file."""

import os
import shlex
import shutil
import sys
from pathlib import Path


def find_problem() -> str:
    """The message for the first prerequisite that is missing, or an empty string."""
    required_version = (Path(__file__).resolve().parents[1] / ".python-version").read_text().strip()
    if sys.version_info[:2] < tuple(map(int, required_version.split("."))):
        actual_version = ".".join(map(str, sys.version_info[:2]))
        requirement = f"Python {required_version} or newer is required"
        if sys.prefix != sys.base_prefix and Path(sys.prefix).parent == Path.cwd():
            return f"{requirement}, but {sys.prefix} has {actual_version}: delete that directory and run make again"
        return f"{requirement}, but {sys.executable} is {actual_version}: install it, or run make with PYTHON=PATH"
    compiler = shlex.split(os.environ.get("CXX") or "g++")[0]
    if shutil.which(compiler) is None:
        return f"megatron-core and Triton need a C++ compiler, but {compiler} is not on PATH: install it, or set CXX"
    return ""


if __name__ == "__main__":
    problem = find_problem()
    sys.exit(f"error: {problem}" if problem else 0)

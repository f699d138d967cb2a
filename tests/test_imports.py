"""Which libraries each entry point loads, with lazy imports (Python 3.15) and with eager ones (Python 3.12)."""

import ast
import json
import os
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TRAINING_LIBRARIES = {"megatron", "deepspeed"}
SLOW_LIBRARIES = {"torch", "transformers", "datasets", "pyarrow", "scipy", "matplotlib"} | TRAINING_LIBRARIES
needs_lazy_imports = pytest.mark.skipif(sys.version_info < (3, 15), reason="__lazy_modules__ needs Python 3.15")


def run_python(code, directory):
    """Return the top-level packages that `code` loaded in a new interpreter, its stdout and its stderr."""
    epilogue = "import json, sys; json.dump(list(sys.modules), open('modules.json', 'w'))"
    process = subprocess.run(
        [sys.executable, "-c", f"{code}\n{epilogue}"],
        cwd=directory,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert process.returncode == 0, process.stderr
    modules = json.loads((directory / "modules.json").read_text())
    return {name.partition(".")[0] for name in modules}, process.stdout, process.stderr


@needs_lazy_imports
@pytest.mark.parametrize(
    ("command", "expected_output"),
    [
        ("--help", "usage: credal"),
        ("pretrain --help", "--parallel.zero"),
        ("pretrain --train.steps 0", "error: train.steps is 0"),
        ("plan --gpus 8 --gpu h100 --model.vocab_size 1024", "deepspeed --num_gpus 8"),
        ("prepare text.txt --out tokens", "tokens: 1 documents"),
        ("import model --out imported --vacuity 2", "error: --vacuity"),
        ("export missing --out exported", "error: "),
        ("generate missing --prompt a", "error: missing"),
        ("score missing --data text.txt --out scores.jsonl", "error: missing"),
        ("calibrate missing --data text.txt", "error: missing"),
        ("evaluate missing --data text.txt --out report", "error: missing"),
        ("explain missing --data text.txt --out explanations", "error: missing"),
        ("profile --out profile --hostfile missing", "error: "),
    ],
)
def test_command_loads_no_slow_library(tmp_path, command, expected_output):
    (tmp_path / "text.txt").write_text("Some text.")
    code = f"""
from contextlib import suppress
from credal_megatron.cli import main
with suppress(SystemExit):
    main({command.split()})
"""
    packages, stdout, stderr = run_python(code, tmp_path)
    assert expected_output in stdout + stderr
    assert not packages & SLOW_LIBRARIES


def test_core_needs_only_torch(tmp_path):
    code = "from credal_megatron import *; from credal_megatron.core import *; credal_attention, KernelError"
    packages, _, _ = run_python(code, tmp_path)
    assert packages & SLOW_LIBRARIES == {"torch"}


def test_importing_the_commands_is_silent_and_does_not_initialize_cuda(tmp_path):
    """`hardware.configure` sets CUDA's environment variables later. Python 3.12 runs all of these imports before it."""
    code = """
import sys, torch
from unittest.mock import Mock
if sys.version_info >= (3, 15):  # make this package's imports eager
    sys.set_lazy_imports_filter(lambda importer, *_: not importer.startswith("credal_megatron"))
cuda_call = torch.cuda.is_available = torch.cuda.device_count = torch.cuda._lazy_init = Mock(return_value=False)
import credal_megatron.cli
cuda_call.assert_not_called()
"""
    packages, stdout, stderr = run_python(code, tmp_path)
    assert "transformers" in packages  # the imports were eager
    assert not packages & TRAINING_LIBRARIES
    assert (stdout, stderr) == ("", "")


def test_every_lazy_module_is_imported_by_the_module_that_lists_it():
    """Python ignores an entry that is misspelled or relative, and the import is then eager."""
    for path in (ROOT / "credal_megatron").rglob("*.py"):
        package = ".".join(path.relative_to(ROOT).parts[:-1])
        lazy_modules, imported_modules = set(), set()
        for node in ast.parse(path.read_text()).body:
            match node:
                case ast.Assign(targets=[ast.Name(id="__lazy_modules__")]):
                    lazy_modules = set(ast.literal_eval(node.value))
                case ast.Import() if lazy_modules:
                    imported_modules |= {alias.name for alias in node.names}
                case ast.ImportFrom() if lazy_modules:
                    imported_modules.add(resolve_name("." * node.level + (node.module or ""), package))
        assert lazy_modules <= imported_modules, path

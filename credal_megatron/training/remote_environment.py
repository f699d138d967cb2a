"""The environment variables that ranks on other nodes inherit from the launching shell."""

import os
from pathlib import Path

from ..errors import ConfigError, summary

_FORWARDED_NAMES = ("PATH", "LD_LIBRARY_PATH", "MASTER_ADDR", "MASTER_PORT")
_FORWARDED_PREFIXES = (
    *("PYTHON", "HF_", "TORCH", "PYTORCH_", "TRITON_", "DS_", "OMP_", "MLFLOW"),
    *("CUDA_", "CUBLAS_", "NCCL_", "GLOO_", "UCX_", "FI_", "MV2_"),
)


def collect_remote_variables() -> dict[str, str]:
    """This process's library settings, overridden by the `.deepspeed_env` files that DeepSpeed's launcher reads."""
    variables = {
        name: value
        for name, value in os.environ.items()
        if name in _FORWARDED_NAMES or name.startswith(_FORWARDED_PREFIXES)
    }
    if variables.get("CUDA_VISIBLE_DEVICES"):  # indices apply to one node, but an empty value requests the CPU
        del variables["CUDA_VISIBLE_DEVICES"]
    for directory in (Path.home(), Path.cwd()):
        path = directory / os.environ.get("DS_ENV_FILE", ".deepspeed_env")
        if path.is_file():
            variables |= _read_variables(path)
    return variables


def _read_variables(path: Path) -> dict[str, str]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {summary(error)}") from error
    variables = {}
    for line_number, line in enumerate(map(str.strip, lines), 1):
        if not line or line.startswith("#"):
            continue
        name, separator, value = map(str.strip, line.partition("="))
        if not separator or not name.isidentifier():
            raise ConfigError(f"{path}, line {line_number}: expected NAME=VALUE")
        variables[name] = os.path.expandvars(value.strip('"'))
    return variables

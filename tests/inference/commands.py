"""Running a command in this process."""

import json

import pytest
import torch

from credal_megatron.errors import UserError

# The references are fp32, which is the default only on a CPU.
DEFAULT_FLAGS = ["--dtype", "fp32"] if torch.cuda.is_available() else []


def run(command, *arguments):
    assert command([*DEFAULT_FLAGS, *map(str, arguments)]) == 0


def refused(command, *arguments):
    with pytest.raises(UserError) as caught:
        run(command, *arguments)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_lines(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]

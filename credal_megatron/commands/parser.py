"""An argument parser whose complaints are one line, like every other error."""

import argparse
import os
from pathlib import Path
from typing import NoReturn, override

from ..errors import ConfigError


class Parser(argparse.ArgumentParser):
    @override
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message} (see {self.prog} --help)")


def user_path(text: str) -> Path:
    """A shell leaves the tilde in `--out=~/model`."""
    return Path(os.path.expanduser(text))

"""A profile's folder, which is never anything else of the user's."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from ...errors import ConfigError, RunError

REPORT, PAGE, PARTS = "profile.json", "profile.html", "parts"
VERSION_KEY = "credal_profile_version"
_LOCK = ".profile.lock"


def check_folder(out: Path, run: Path) -> None:
    if out.resolve().is_relative_to(run.resolve()):
        raise ConfigError(f"--out {out} is in run.dir, which is for the run alone: name another folder")
    try:
        is_ours = (out / REPORT).is_file() and VERSION_KEY.encode() in (out / REPORT).read_bytes()
        is_empty = not out.exists() or (out.is_dir() and {x.name for x in out.iterdir()} <= {_LOCK})
    except OSError as error:
        raise ConfigError(f"cannot read --out {out}: {error.strerror}") from error
    if not is_ours and not is_empty:
        raise ConfigError(f"--out {out} is neither an empty folder nor a profile's: name another")


@contextmanager
def only_sweep(out: Path) -> Iterator[None]:
    out.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(out / _LOCK).acquire(blocking=False)
    except Timeout as error:
        raise RunError(f"another sweep is using {out}: wait for it, or name another folder") from error
    with held:
        for order in (out / PARTS).glob("order_*"):  # any ranks that a killed sweep left behind now end
            order.unlink()
        yield

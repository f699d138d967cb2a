"""The licence files of a Hugging Face model, whose text `Origin` carries from an import to every export."""

import logging
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from .description import Origin

log = logging.getLogger(__name__)

MAX_LICENSE_BYTES = 1 << 20
_STANDARD_NAMES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "LICENCE", "NOTICE", "NOTICE.txt", "USE_POLICY.md")
# A name comes from a model card, so it must not be able to replace an export's card, configs or code.
_SAFE_NAME = re.compile(r"(?!readme)\w[\w-]*(\.\d+)*(\.(txt|md|rst))?", re.IGNORECASE)
_LINK_KEY = "license_link"


def read_license_files(locate_file: Callable[[str], Path | None], card_fields: dict[str, str]) -> dict[str, str]:
    """The text of the standard files and of the target of a relative `license_link`, by file name."""
    link = PurePosixPath(card_fields.get(_LINK_KEY, ""))
    is_repository_file = _SAFE_NAME.fullmatch(link.name) and all(map(_SAFE_NAME.fullmatch, link.parts))
    texts = {}
    for name in dict.fromkeys([*_STANDARD_NAMES, *([str(link)] if is_repository_file else [])]):
        if (path := locate_file(name)) is None:
            continue
        if path.stat().st_size > MAX_LICENSE_BYTES:
            log.warning("%s is over the limit of %s bytes: copy it into the export", path, f"{MAX_LICENSE_BYTES:,}")
        else:
            texts[PurePosixPath(name).name] = path.read_bytes().decode(errors="surrogateescape")
    return texts


def write_license_files(directory: Path, origin: Origin) -> None:
    for name in filter(_SAFE_NAME.fullmatch, origin.license_files):
        (directory / name).write_bytes(origin.license_files[name].encode(errors="surrogateescape"))


def get_card_fields(origin: Origin) -> dict[str, str]:
    """`origin.license`, in which a relative link is kept only if the export has its target."""
    fields = dict(origin.license)
    link = fields.pop(_LINK_KEY, "")
    if "://" in link:
        return origin.license
    name = PurePosixPath(link).name
    return fields | ({_LINK_KEY: name} if name in origin.license_files else {})

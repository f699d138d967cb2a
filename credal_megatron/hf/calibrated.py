"""A model that carries its calibration from and to its folder, and applies it only while it is the same model."""

import os
import stat
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, override

from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import cached_file

from .calibration import CALIBRATION_FILE, Calibration, CalibrationError, QuestionCalibration
from .fingerprint import fingerprint, glance, network_fingerprint
from .prompting import Messages

_HUB_OPTIONS = ("cache_dir", "force_download", "proxies", "token", "revision", "local_files_only", "subfolder")


class CalibratedModel(PreTrainedModel):
    _stored_calibration: bytes | None = None  # parsed when it is needed, so that a damaged one stops nothing else
    _calibration_mode = 0o666  # the permissions of the file that it was read from
    _checked_calibration: tuple[str, Calibration] | None = None  # with the glance at which it was checked

    @classmethod
    @override
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike | None, *args: Any, **kwargs: Any) -> Any:
        """transformers' `from_pretrained`, which also fetches the calibration if there is one."""
        hub = {name: kwargs[name] for name in _HUB_OPTIONS if name in kwargs}
        loaded = super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)
        if pretrained_model_name_or_path is not None:
            lenient = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
            if path := cached_file(pretrained_model_name_or_path, CALIBRATION_FILE, **hub, **lenient):
                model = loaded[0] if isinstance(loaded, tuple) else loaded
                model._stored_calibration = Path(path).read_bytes()
                model._calibration_mode = Path(path).stat().st_mode
        return loaded

    @override
    def save_pretrained(self, save_directory: str | os.PathLike, *args: Any, **kwargs: Any) -> None:
        """transformers' `save_pretrained`. The calibration goes along only if the model is still the same."""
        if self._stored_calibration is not None and kwargs.get("is_main_process", True):
            with suppress(CalibrationError):
                calibration = Calibration.from_json(self._stored_calibration)
                calibration.check(network_fingerprint(self))
                # First, so that push_to_hub finds it.
                path = Path(save_directory, CALIBRATION_FILE)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch()
                path.chmod(stat.S_IMODE(path.stat().st_mode) & (self._calibration_mode | stat.S_IRWXU))
                path.write_text(calibration.to_json(), encoding="utf-8")
        super().save_pretrained(save_directory, *args, **kwargs)

    def _calibration_for(
        self, tokenizer: PreTrainedTokenizerBase, chats: Sequence[Messages] = (), max_new_tokens: int | None = None
    ) -> QuestionCalibration | None:
        if self._stored_calibration is None:
            return None
        try:
            now = glance(self, tokenizer)
            if self._checked_calibration is None or self._checked_calibration[0] != now:
                stored = Calibration.from_json(self._stored_calibration)
                stored.check(fingerprint(self, tokenizer))
                self._checked_calibration = now, stored
                for message in stored.list_warnings(self):
                    warnings.warn(message, stacklevel=3)
            if calibration := self._checked_calibration[1].questions:
                calibration.check_length(max_new_tokens or calibration.max_new_tokens)
                for messages in chats:
                    calibration.check_system(messages)
        except CalibrationError as error:
            fix = "run `credal calibrate` again, or pass calibrated=False"
            raise CalibrationError(f"the model's calibration does not apply, as {error}: {fix}") from None
        return calibration

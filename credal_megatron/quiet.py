"""Loading other libraries without their chatter."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Import Megatron and DeepSpeed in this. They report on extras that we do not use; errors still show."""
    warnings.filterwarnings("ignore", module=r"(megatron|deepspeed)\.")
    warnings.filterwarnings("ignore", category=FutureWarning, module=r"torch\.")  # about calls that they make
    warnings.filterwarnings("ignore", r"barrier\(\): using the device")  # which is set, and the right one
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
    for name in ("megatron", "DeepSpeed"):
        logging.getLogger(name).setLevel(logging.ERROR)

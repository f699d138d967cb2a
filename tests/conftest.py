import os

import pytest
import torch


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def isolate_state_directory(tmp_path_factory):
    """`credal calibrate` records its rows' digests there."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


def pytest_configure():
    # The tensors here are small, and spinning worker threads only get in the way of other ranks.
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"

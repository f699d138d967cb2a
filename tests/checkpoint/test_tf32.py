"""Tolerance checks use full fp32 matmuls, whichever API has enabled TF32."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch

from credal_megatron.checkpoint import passages
from credal_megatron.checkpoint.export import export
from credal_megatron.checkpoint.importing import import_model
from credal_megatron.core.precision import use_full_fp32_matmuls
from credal_megatron.inference import load
from tests.models import save_stock

MATMUL_BACKENDS = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)
ENABLE_TF32 = {
    "legacy high": lambda: torch.set_float32_matmul_precision("high"),
    "legacy medium": lambda: torch.set_float32_matmul_precision("medium"),
    "allow_tf32": lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
    "backend fp32_precision": lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    "global fp32_precision": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
}


def reset_precision():
    torch.set_float32_matmul_precision("highest")
    for backend in (torch.backends, *MATMUL_BACKENDS):
        backend.fp32_precision = "none"


@pytest.fixture(autouse=True)
def default_precision(monkeypatch):
    monkeypatch.setattr(passages, "_TOKENS", 1536)
    reset_precision()
    yield
    reset_precision()


def get_precision_settings():
    settings = [backend.fp32_precision for backend in MATMUL_BACKENDS]
    for getter in (torch.get_float32_matmul_precision, lambda: torch.backends.cuda.matmul.allow_tf32):
        try:
            settings.append(getter())
        except RuntimeError:
            settings.append("mixed APIs")
    return settings


@contextmanager
def record_precisions():
    precisions = set()

    def record_precision(*_):
        precisions.add(torch.backends.cuda.matmul.fp32_precision)

    with torch.nn.modules.module.register_module_forward_pre_hook(record_precision):
        yield precisions


@pytest.mark.parametrize("api", ENABLE_TF32)
def test_the_callers_settings_are_restored_after_an_exception(api):
    ENABLE_TF32[api]()
    expected = get_precision_settings()
    with use_full_fp32_matmuls():
        assert get_precision_settings() == ["ieee", "ieee", "highest", False]
    with pytest.raises(ZeroDivisionError):
        use_full_fp32_matmuls()(divmod)(1, 0)
    assert get_precision_settings() == expected


def test_backends_still_inherit_the_global_setting():
    torch.backends.fp32_precision = "tf32"
    with use_full_fp32_matmuls():
        pass
    torch.backends.fp32_precision = "ieee"
    assert torch.backends.cuda.matmul.fp32_precision == "ieee"


def test_import_export_and_explain_disable_tf32(tmp_path):
    save_stock(tmp_path / "stock", num_hidden_layers=1)
    torch.set_float32_matmul_precision("high")
    with record_precisions() as import_precisions:
        import_model(str(tmp_path / "stock"), tmp_path / "imported")
    with record_precisions() as export_precisions:
        export(tmp_path / "imported", tmp_path / "export")
    with record_precisions() as explain_precisions:
        load(tmp_path / "export").explain(["A class"], budget=17)
    assert [import_precisions, export_precisions, explain_precisions] == [{"ieee"}] * 3
    assert torch.get_float32_matmul_precision() == "high"


def save_wide_model(directory):
    shape = {"hidden_size": 2048, "intermediate_size": 4096, "num_attention_heads": 16, "num_hidden_layers": 2}
    model = save_stock(directory, **shape)
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.data *= 0.1  # a standard deviation of 0.02 keeps the attention scores near 1 at this width
    model.save_pretrained(directory)


@pytest.mark.gpu
@pytest.mark.parametrize("api", ["legacy high", "backend fp32_precision"])
def test_a_wide_model_is_imported_and_exported_with_tf32_enabled(tmp_path, api):
    save_wide_model(tmp_path / "stock")
    ENABLE_TF32[api]()
    import_model(str(tmp_path / "stock"), tmp_path / "imported")
    assert max(export(tmp_path / "imported", tmp_path / "export").errors.values()) < 2e-5
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


@pytest.mark.gpu
def test_the_ngc_environment_variable_is_overridden():
    script = """
import torch
from credal_megatron.core.precision import use_full_fp32_matmuls

def compute_error():
    x = torch.randn(2048, 2048, device="cuda")
    expected = x.double() @ x.double()
    return ((x @ x - expected).norm() / expected.norm()).item()

errors = [compute_error(), use_full_fp32_matmuls()(compute_error)(), compute_error()]
assert [error > 2e-5 for error in errors] == [True, False, True], errors
"""
    environment = os.environ | {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, timeout=120)
    assert result.returncode == 0, result.stderr.decode()

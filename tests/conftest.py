import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from support import make_checkpoint

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton's kernels then run on NumPy

settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    """The directory of a small random BERT without dropout, whose vocabulary covers the samples."""
    return str(make_checkpoint(tmp_path_factory.mktemp("tiny")))


@pytest.fixture(scope="session")
def dropout_checkpoint(tmp_path_factory):
    """The directory of the same model with a dropout probability of 0.1."""
    return str(make_checkpoint(tmp_path_factory.mktemp("noisy"), dropout=0.1))


@pytest.fixture(scope="session")
def modernbert_checkpoint(tmp_path_factory):
    return str(make_checkpoint(tmp_path_factory.mktemp("modernbert"), "ModernBertModel"))


@pytest.fixture(scope="session")
def adapter_checkpoint(tmp_path_factory):
    """The directory of a small MPNet, which runs through transformers' AutoModel."""
    return str(make_checkpoint(tmp_path_factory.mktemp("mpnet"), "MPNetModel", pad_token_id=0))


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MULTITASK_BERT_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session", autouse=True)
def register_cpu_mm_with_out_dtype():
    """torch has this operator only for CUDA. With it, `CudaLinear` runs on a CPU too."""

    def mm_with_out_dtype(left, right, out_dtype, out=None):
        return torch.mm(left.to(out_dtype), right.to(out_dtype), out=out)

    library = torch.library.Library("aten", "IMPL")
    for overload in ("mm.dtype", "mm.dtype_out"):
        library.impl(overload, mm_with_out_dtype, "CPU")
    yield


@pytest.fixture(scope="session")
def public_data_directory():
    """The directory of the public data sets, with the layout in docs/architecture.md."""
    if not (directory := os.environ.get("MULTITASK_BERT_TEST_DATA")):
        pytest.skip("set MULTITASK_BERT_TEST_DATA to run the tests on real data and models")
    return Path(directory)

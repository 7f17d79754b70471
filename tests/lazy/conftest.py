import pytest
import torch

import fastconv
from fastconv.lazy_tensors.reader import Reader
from tests.support.models import write_llama


@pytest.fixture
def stored(tmp_path):
    return write_llama(tmp_path / "hf", torch.float32)


@pytest.fixture
def block(stored, tmp_path):
    return fastconv.lazy(tmp_path / "hf", batch=True)  # Other tests may have left threads behind.


@pytest.fixture
def jobs(monkeypatch):
    """How many elements each native job makes."""
    sizes, fill = [], Reader.fill

    def counted(self, pairs):
        sizes.append(sum(target.numel() for _, target in pairs))
        fill(self, pairs)

    monkeypatch.setattr(Reader, "fill", counted)
    return sizes

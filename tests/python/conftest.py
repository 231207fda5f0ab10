"""These tests run against the installed package. Each that takes `device` is skipped for CUDA without a GPU."""

import pytest
import torch

torch.backends.cudnn.allow_tf32 = False
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request):
    return request.param


@pytest.fixture(params=[pytest.param("cuda", marks=NEEDS_GPU)])
def gpu(request):
    return request.param


@pytest.fixture(autouse=True)
def same_start():
    torch.manual_seed(1)

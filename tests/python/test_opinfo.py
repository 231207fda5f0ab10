"""PyTorch's own samples for its norms."""

import norma_torch.functional as N
import pytest
import torch
from support import FLOATS, TOLERANCE, assert_near, with_gradients
from torch.testing._internal.common_methods_invocations import op_db

NAMES = ["layer_norm", "rms_norm", "group_norm", "instance_norm", "batch_norm", "normalize"]
INFOS = {name: next(op for op in op_db if op.name == f"nn.functional.{name}") for name in NAMES}


def run(function, sample, dtype):
    """The result, the gradients, and the tensors afterwards, which shows the running statistics."""
    given = {"input": sample.input, **dict(enumerate(sample.args)), **sample.kwargs}
    copies = {k: v.detach().to(dtype, copy=True) if torch.is_tensor(v) else v for k, v in given.items()}
    keys = [k for k, v in given.items() if torch.is_tensor(v) and v.requires_grad]

    def call(*tensors):
        arguments = copies | dict(zip(keys, tensors, strict=True))
        positional = [arguments.pop(k) for k in ("input", *range(len(sample.args)))]
        return function(*positional, **arguments)

    return with_gradients(call, [copies[k] for k in keys]) + [v for v in copies.values() if torch.is_tensor(v)]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_samples(name, dtype, device):
    info, ours = INFOS[name], getattr(N, name)
    samples = list(info.reference_inputs(device, dtype, requires_grad=True))
    assert len(samples) >= 5
    for sample in samples:
        if name == "rms_norm" and sample.kwargs.get("eps") is None:
            sample.kwargs["eps"] = 2.0**-23
        expected = run(info.op, sample, torch.float64)
        if sample.kwargs.get("eps", 0) < 0:
            with pytest.raises(RuntimeError, match="needs to be finite and 0 or more"):
                run(ours, sample, dtype)
            continue
        is_pytorchs = sample.kwargs.get("p", 2) != 2 or (name == "batch_norm" and not sample.kwargs.get("training"))
        assert_near(
            run(ours, sample, dtype), run(info.op, sample, dtype) if is_pytorchs else expected, TOLERANCE[dtype]
        )


@pytest.mark.parametrize("name", [name for name in NAMES if INFOS[name].error_inputs_func])
def test_error_samples(name, device):
    for error in INFOS[name].error_inputs(device):
        sample = error.sample_input
        if sample.input.numel() == 0:
            continue  # Norma gives an empty result, where some releases of PyTorch refuse
        with pytest.raises(RuntimeError, match="but"):
            getattr(N, name)(sample.input, *sample.args, **sample.kwargs)

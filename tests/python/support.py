"""The table of forms that the tests share, and the comparison of results with their gradients."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import norma_torch
import norma_torch.functional as N
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
# Relative to the largest element: a rounding and a half in the 16-bit types.
TOLERANCE = {torch.float64: 1e-11, torch.float32: 1e-5, torch.float16: 1.5 * 2**-11, torch.bfloat16: 1.5 * 2**-8}


class Form(NamedTuple):
    shapes: list[tuple[int, ...]]
    ours: Callable
    reference: Callable


def last(x):
    return x.contiguous(memory_format=torch.channels_last)


def padding(x):
    """Samples of five, two and no valid positions."""
    return torch.arange(5, device=x.device) >= torch.tensor([[5], [2], [0]], device=x.device)


def masked(x, w, b, zero_padding):
    samples = []
    for sample, length in zip(x, (5, 2, 0), strict=True):
        groups = sample.unflatten(0, (2, -1))
        if length > 0:
            variance, mean = torch.var_mean(groups[..., :length], (1, 2), correction=0, keepdim=True)
        samples.append(((groups - mean) / (variance + 1e-5).sqrt() if length > 0 else groups * 0).flatten(0, 1))
    y = torch.stack(samples) * w[:, None] + b[:, None]
    return F.silu(y) * ~padding(x)[:, None] if zero_padding else y


def angles(x):
    angle = torch.arange(20, device=x.device).view(5, 4) / 3
    return {"cos": angle.cos(), "sin": angle.sin()}


def rotated(y):
    table = angles(y)
    pairs = torch.complex(*y.chunk(2, -1)) * torch.complex(table["cos"], table["sin"])
    return torch.cat((pairs.real, pairs.imag), -1)


def rms(x, w):
    return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * w


def layer(x, w=None, b=None):
    return F.layer_norm(x, x.shape[-1:], w, b)


ROWS, EACH, IMAGE, CHANNELS = (3, 5, 8), (3, 1, 8), (3, 4, 2, 5), [(4,), (4,)]
FORMS = {
    "layer": Form([ROWS, (8,), (8,)], lambda x, w, b: N.layer_norm(x, [8], w, b), layer),
    "layer, two axes": Form([ROWS], lambda x: N.layer_norm(x, x.shape[1:]), lambda x: F.layer_norm(x, (5, 8))),
    "rms": Form([ROWS, (8,)], lambda x, w: N.rms_norm(x, 8, w, 1e-6), rms),
    "rms, offset": Form(
        [ROWS, (8,)], lambda x, w: N.rms_norm(x, 8, w, 1e-6, weight_offset=1), lambda x, w: rms(x, 1 + w)
    ),
    "rms, strided": Form(
        [(3, 5, 19), (8,)], lambda x, w: N.rms_norm(x[..., 1:9], 8, w, 1e-6), lambda x, w: rms(x[..., 1:9], w)
    ),
    "add, layer": Form(
        [ROWS, ROWS, (8,), (8,)],
        lambda x, r, w, b: N.add_layer_norm(x, r, 8, w, b),
        lambda x, r, w, b: (layer(x + r, w, b), x + r),
    ),
    "add, only y": Form(
        [ROWS, ROWS, (8,)], lambda x, r, w: N.add_rms_norm(x, r, 8, w, 1e-6)[0], lambda x, r, w: rms(x + r, w)
    ),
    "add, only the sum": Form([ROWS, ROWS], lambda x, r: N.add_rms_norm(x, r, 8)[1], lambda x, r: x + r),
    "modulated": Form(
        [ROWS, EACH, EACH],
        lambda x, a, b: N.layer_norm(x, 8, scale=a, shift=b, activation="silu"),
        lambda x, a, b: F.silu(layer(x) * (1 + a) + b),
    ),
    "scaled branch": Form(
        [ROWS, ROWS, EACH],
        lambda x, r, s: N.add_layer_norm(x, r, 8, branch_scale=s),
        lambda x, r, s: (layer(r + x * s), r + x * s),
    ),
    "gate": Form(
        [ROWS, ROWS, (8,)], lambda x, z, w: N.rms_norm(x, 8, w, 1e-6, gate=z), lambda x, z, w: rms(x, w) * F.silu(z)
    ),
    "gate first": Form(
        [ROWS, ROWS, (8,)],
        lambda x, z, w: N.rms_norm(x, 8, w, 1e-6, gate=z, gate_first=True),
        lambda x, z, w: rms(x * F.silu(z), w),
    ),
    "rotary": Form([ROWS, (8,)], lambda x, w: N.rms_norm(x, 8, w, 1e-6, **angles(x)), lambda x, w: rotated(rms(x, w))),
    "over channels": Form(
        [IMAGE, *CHANNELS],
        lambda x, w, b: N.layer_norm(x, 4, w, b, dim=1),
        lambda x, w, b: layer(x.movedim(1, -1), w, b).movedim(-1, 1),
    ),
    "l2": Form([ROWS], lambda x: N.l2_norm(x, 1), lambda x: x / (x.square().sum(1, keepdim=True) + 1e-6).sqrt()),
    "normalize": Form([ROWS], lambda x: N.normalize(x, eps=2.1), lambda x: F.normalize(x, eps=2.1)),
    "weight": Form([ROWS, (1, 5, 1)], lambda v, g: N.weight_norm(v, g, 1), lambda v, g: torch._weight_norm(v, g, 1)),
    "weight, whole": Form([ROWS, ()], lambda v, g: N.weight_norm(v, g, -1), lambda v, g: g * v / v.norm()),
    "group": Form(
        [IMAGE, *CHANNELS], lambda x, w, b: N.group_norm(x, 2, w, b), lambda x, w, b: F.group_norm(x, 2, w, b)
    ),
    "group, last, silu": Form(
        [IMAGE, *CHANNELS],
        lambda x, w, b: N.group_norm(last(x), 2, w, b, activation="silu"),
        lambda x, w, b: F.silu(F.group_norm(x, 2, w, b)),
    ),
    "group, modulated": Form(
        [IMAGE, (3, 4), (3, 4)],
        lambda x, a, b: N.group_norm(x, 2, scale=a, shift=b, activation="relu"),
        lambda x, a, b: F.relu(F.group_norm(x, 2) * (1 + a[..., None, None]) + b[..., None, None]),
    ),
    "group, masked": Form(
        [(3, 4, 5), *CHANNELS],
        lambda x, w, b: N.group_norm(x, 2, w, b, padding_mask=padding(x)),
        lambda x, w, b: masked(x, w, b, False),
    ),
    "group, zero padding": Form(
        [(3, 4, 5), *CHANNELS],
        lambda x, w, b: N.group_norm(x, 2, w, b, padding_mask=padding(x), zero_padding=True, activation="silu"),
        lambda x, w, b: masked(x, w, b, True),
    ),
    "instance": Form(
        [IMAGE, *CHANNELS],
        lambda x, w, b: N.instance_norm(x, weight=w, bias=b),
        lambda x, w, b: F.instance_norm(x, weight=w, bias=b),
    ),
    "batch": Form(
        [IMAGE, *CHANNELS],
        lambda x, w, b: N.batch_norm(x, None, None, w, b, True, activation="silu"),
        lambda x, w, b: F.silu(F.batch_norm(x, None, None, w, b, True)),
    ),
    "batch, last": Form(
        [IMAGE, *CHANNELS],
        lambda x, w, b: N.batch_norm(last(x), None, None, w, b, True),
        lambda x, w, b: F.batch_norm(x, None, None, w, b, True),
    ),
}
# Their accuracy falls as |bias / weight| grows, so the weight is kept away from zero.
MEMORY_EFFICIENT_FORMS = {
    "layer, from y": Form(
        [ROWS, (8,), (8,)],
        lambda x, w, b: N.layer_norm(x, 8, w.exp(), b, memory_efficient=True),
        lambda x, w, b: layer(x, w.exp(), b),
    ),
    "add, from y": Form(
        [ROWS, ROWS, (8,)],
        lambda x, r, w: N.add_rms_norm(x, r, 8, w.exp(), 1e-6, memory_efficient=True),
        lambda x, r, w: (rms(x + r, w.exp()), x + r),
    ),
}
ALL_FORMS = FORMS | MEMORY_EFFICIENT_FORMS


def draw(form, dtype, device):
    """Odd multiples of 1/4 below 3, so that a + b · c is exact in every dtype."""
    return [(torch.randint(-6, 6, shape) / 2 + 0.25).to(device, dtype).requires_grad_() for shape in form.shapes]


def with_gradients(call, tensors, parameters=()):
    """The results, and then the gradient of each tensor and parameter for a dy that is exact in every dtype."""
    tensors = [t.detach().requires_grad_(t.is_floating_point()) for t in tensors]
    results = call(*tensors)
    results = list(results) if isinstance(results, tuple) else [results]
    grads = [
        (torch.arange(y.numel(), device=y.device).cos() * 16).round().view(y.shape).to(y.dtype) / 16 for y in results
    ]
    leaves = [t for t in (*tensors, *parameters) if t.requires_grad]
    return [*results, *torch.autograd.grad(results, leaves, grads, materialize_grads=True)]


def assert_near(got, expected, tolerance):
    for ours, theirs in zip(got, expected, strict=True):
        size = max(1.0, theirs.detach().abs().max().item()) if theirs.numel() > 0 else 1.0
        torch.testing.assert_close(ours.double().cpu(), theirs.double().cpu(), rtol=0, atol=tolerance * size)


def operations(call):
    """The names of the outermost operators that the call runs. A dispatch mode would change its path."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()

    def is_operator(event):
        return event is not None and event.name.startswith(("aten::", "norma::norm_"))

    return [event.name for event in profile.events() if is_operator(event) and not is_operator(event.cpu_parent)]


def randomised(model, device, dtype=torch.float64):
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, 0.5, 0.3)
    return model.to(device, dtype)


def trained(model, *inputs):
    return with_gradients(model, inputs, model.parameters()) + list(model.buffers())


def swapped_copy(model):
    ours = copy.deepcopy(model)
    assert norma_torch.swap(ours)
    return ours


class Kernels(TorchDispatchMode):
    """Counts the passes that reach Norma's operators."""

    def __init__(self):
        super().__init__()
        self.forward = self.backward = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.forward += operator is torch.ops.norma.norm_forward.default
        self.backward += operator is torch.ops.norma.norm_backward.default
        return operator(*args, **(kwargs or {}))

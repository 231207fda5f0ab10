"""PyTorch's functions as `swap` runs them: with PyTorch's dtypes, strides and errors.

Each leaves to PyTorch what the kernels lack, and under torch.compile what Inductor fuses with its neighbours.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ._fusion import Deferred, Use, force
from ._operator import _C, compiled_norm, is_channels_last

_UNKNOWN = Use()
_try_norm, _is_any_autocast_enabled = _C.try_norm, torch._C._is_any_autocast_enabled
_BEFORE_2_15 = torch.__version__ < "2.15"
# The functions whose result autocast makes f32.
_WIDENED = {
    (name, device.lower())
    for name in ("layer_norm", "rms_norm", "group_norm")
    for device in ("CPU", "CUDA")
    if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", f"Autocast{device}")
}
# A function that the program has patched, at any time, is not replaced.
_GENUINE: dict[str, Any] = {
    name: function if (function := getattr(F, name)).__code__.co_filename == F.__file__ else None
    for name in ("layer_norm", "rms_norm", "group_norm", "batch_norm", "instance_norm", "normalize")
}


def read_dtype(x: Tensor, use: Use, usual: torch.dtype) -> torch.dtype:
    """The usual dtype of a result, or the one to which its only reader would round it."""
    device = "cuda" if x.is_cuda else "cpu"
    is_rounded = usual is torch.float32 and torch.is_autocast_enabled(device) and use.product() is not None
    return torch.get_autocast_dtype(device) if is_rounded else usual


def _autocast_dtype(name: str, x: Tensor, use: Use) -> torch.dtype:
    device = "cuda" if x.is_cuda else "cpu"
    is_widened = (name, device) in _WIDENED and x.dtype is not torch.float64 and torch.is_autocast_enabled(device)
    return read_dtype(x, use, torch.float32 if is_widened else x.dtype)


def _is_eager(name: str, x: Any) -> bool:
    return type(x) is Tensor and not is_dynamo_compiling() and getattr(F, name) is _GENUINE[name]


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    use: Use = _UNKNOWN,
) -> Any:
    if not _is_eager("layer_norm", input):
        y = None
    # Autocast leaves the usual case as it is. A step that the host limits can feel each call that this saves.
    elif (use.layer is None and input.dtype is torch.float32) or not _is_any_autocast_enabled():
        y = _try_norm("layer_norm", normalized_shape, eps, input, None, weight, bias)
    else:
        dtype = _autocast_dtype("layer_norm", input, use)
        y = _try_norm("layer_norm", normalized_shape, eps, input, None, weight, bias, out_dtype=dtype)
    if y is None:
        y = F.layer_norm(input, normalized_shape, weight, bias, eps)
    return y if use.activation is None else use.activated(y)


def modulated(y: Any, scale: Any, shift: Any) -> Any:
    """adaLN, where y may be deferred."""
    fused = None
    if type(y) is Deferred and y.call[0] is layer_norm and y.activation is None:
        fused = _modulated_layer_norm(scale, shift, *y.call[1], **y.call[2])
    return force(y) * (1 + scale) + shift if fused is None else fused


def _modulated_layer_norm(
    scale: Any, shift: Any, input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    """None unless each sample has one row of each factor."""
    if not all(_is_eager("layer_norm", t) and t.is_floating_point() and not t.is_nested for t in (input, scale, shift)):
        return None
    each = (*input.shape[:1], *[1] * (input.dim() - 2), *input.shape[-1:])
    if not scale.shape == shift.shape == each or len(normalized_shape) != 1:
        return None
    factors = torch.promote_types(scale.dtype, shift.dtype)
    x = input.to(torch.promote_types(_autocast_dtype("layer_norm", input, _UNKNOWN), factors))
    return _try_norm("layer_norm", normalized_shape, eps, x.contiguous(), None, weight, bias, scale, shift)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    use: Use = _UNKNOWN,
) -> Any:
    y = None
    if _is_eager("rms_norm", input) and not input.is_nested and (input.is_contiguous() or _has_ordered_axes(input)):
        dtype = _autocast_dtype("rms_norm", input, use) if _is_any_autocast_enabled() else None
        y = _try_norm("rms_norm", normalized_shape, eps, input, None, weight, out_dtype=dtype)
    return use.activated(F.rms_norm(input, normalized_shape, weight, eps) if y is None else y)


def _has_ordered_axes(x: Tensor) -> bool:
    """Whether an element-wise function of x is contiguous."""
    return 0 not in x.stride() and list(x.stride()) == sorted(x.stride(), reverse=True)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    use: Use = _UNKNOWN,
) -> Any:
    if type(input) is Tensor and F.group_norm is _GENUINE["group_norm"]:
        is_last = is_channels_last(input)
        is_row_major = _BEFORE_2_15 and input.is_cuda  # PyTorch's result, for any input
        if is_dynamo_compiling():
            # Inductor reduces the groups of channels-last images slowly.
            # Under PyTorch 2.11's torch.compile, `is_exporting()` is always true.
            is_exporting = torch.compiler._is_exporting_flag if _BEFORE_2_15 else torch.compiler.is_exporting()
            run = compiled_norm if is_last and not is_exporting else None
        else:
            run = _try_norm if is_last or is_row_major or input.dim() not in (4, 5) or input.is_contiguous() else None
        if run is not None:
            activation = use.activation if is_last or use.activation == "silu" else None  # rows have no ReLU
            dtype = _autocast_dtype("group_norm", input, use) if _is_any_autocast_enabled() else None
            y = run("group_norm", (num_groups,), eps, input, None, weight, bias, out_dtype=dtype, activation=activation)
            if y is not None:
                y = _contiguous_unless_unseen(y, use) if is_last and is_row_major else y
                return y if activation else use.activated(y)
    return use.activated(F.group_norm(input, num_groups, weight, bias, eps))


def _contiguous_unless_unseen(y: Tensor, use: Use) -> Tensor:
    """A convolution with a channels-last weight gives the same result for either layout."""
    product = use.product()
    is_unseen = product is not None and product.weight.stride(1) == 1 and product.weight.stride(-1) != 1
    return y if is_unseen else y.contiguous()


def _is_trainable(x: Tensor) -> bool:
    return x.numel() > 0 and (x.is_contiguous() or is_channels_last(x))


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    use: Use = _UNKNOWN,
    counter: Tensor | None = None,
) -> Any:
    """It adds 1 to the counter."""
    if (
        _is_eager("batch_norm", input)
        and training
        and _is_trainable(input)
        and (running_mean is None or running_mean.itemsize > 2)
    ):
        state = {"running_mean": running_mean, "running_var": running_var, "counter": counter, "momentum": momentum}
        y = _try_norm("batch_norm", (), eps, input, None, weight, bias, activation=use.activation, **state)
        if y is not None:
            return y
    if counter is not None:
        counter.add_(1)
    return use.activated(F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps))


def start_batch_norm(usual: Any, self: Any, input: Tensor) -> Any:
    """The module's `forward`, with its counter inside the kernel. `usual` takes the rarer cases."""
    if type(input) is not Tensor or not (self.training and self.track_running_stats) or self.momentum is None:
        return usual(self, input)
    self._check_input_dim(input)
    tensors = input, self.running_mean, self.running_var, self.weight, self.bias
    return Deferred(batch_norm, *tensors, True, self.momentum, self.eps, counter=self.num_batches_tracked)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    use: Use = _UNKNOWN,
) -> Any:
    measures = use_input_stats and running_mean is None and running_var is None
    if _is_eager("instance_norm", input) and measures and input.numel() > 0 and input.shape[2:].numel() > 1:
        y = _try_norm("group_norm", input.shape[1:2], eps, input, None, weight, bias)
        if y is not None:
            return use.activated(_contiguous_unless_unseen(y, use))
    y = F.instance_norm(input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)
    return use.activated(y)


def _keeps_dtype(x: Tensor) -> bool:
    """Whether autocast leaves alone the functions that are made of a `norm`."""
    return x.itemsize > 2 or not _is_any_autocast_enabled()


def normalize(
    input: Tensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12, out: Tensor | None = None, use: Use = _UNKNOWN
) -> Any:
    y = None
    if _is_eager("normalize", input) and p == 2 and out is None and input.is_contiguous() and _keeps_dtype(input):
        y = None if dim is None else _try_norm("normalize", (), eps, input, dim=dim)
    return use.activated(F.normalize(input, p, dim, eps, out) if y is None else y)


def weight_norm(v: Tensor, g: Tensor, dim: int = 0, use: Use = _UNKNOWN) -> Any:
    w = None
    if type(v) in (Tensor, torch.nn.Parameter) and not is_dynamo_compiling() and v.is_contiguous() and _keeps_dtype(v):
        if type(g) in (Tensor, torch.nn.Parameter) and g.dtype is v.dtype and g.dim() == (0 if dim == -1 else v.dim()):
            w = _try_norm("weight_norm", (), 0.0, v, None, g, dim=None if dim == -1 else dim)
    return use.activated(torch._weight_norm(v, g, dim) if w is None else w)


def name_for(function: Any) -> str | None:
    """The name of the function here that takes this one's place."""
    if function is torch._weight_norm:
        return "weight_norm"
    name = getattr(function, "__name__", None)
    return name if isinstance(name, str) and name in _GENUINE and function is getattr(F, name) else None


NAMES = {*_GENUINE, "_weight_norm"}

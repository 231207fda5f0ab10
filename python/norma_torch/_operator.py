"""The one call of a norm, and the shapes of its operators' results. `call.hpp` has their arguments.

`norma::norm_forward` returns y, any sum and the statistics. `norma::norm_backward` returns the wanted gradients.
Neither is differentiable. `norma::norm` is the forward pass with its gradient, and without the statistics.
"""

import math
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from ._formulas import ROLES, formula, wide_dtype

if (_built := Path(__file__).with_name("torch_version.txt").read_text()) != torch.__version__.split("+")[0]:
    raise ImportError(
        f"norma_torch: got PyTorch {torch.__version__}, but was built for {_built}; install it again, with pip's flags "
        "--force-reinstall --no-deps --no-cache-dir --no-build-isolation"
    )

from . import _C as _C  # noqa: E402

_MAX_RANK = 8
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_HAS_CUDA = torch._C._dispatch_has_kernel_for_dispatch_key("norma::norm_forward", "CUDA")
if not _HAS_CUDA and torch.version.cuda is not None and torch.cuda.device_count() > 0:
    warnings.warn(
        "norma_torch was built without nvcc, so tensors on a GPU use PyTorch's norms; install it again with nvcc",
        stacklevel=1,
    )


def norm(*arguments: Any, **options: Any) -> Any:
    """y, or y and the sum, from the kernels or else from the formula."""
    results = compiled_norm(*arguments, **options) if is_compiling() else _C.norm(*arguments, **options)
    if results is not None:
        return results
    if isinstance(arguments[3], torch.fx.Proxy):
        return torch.overrides.handle_torch_function(norm, arguments[3:4], *arguments, **options)
    return formula(*arguments, **options)


def compiled_norm(*arguments: Any, **options: Any) -> Any:
    """`_C.norm`, as torch.compile can trace it."""
    if not has_kernels(*[value for value in (*arguments, *options.values()) if isinstance(value, Tensor)]):
        return None
    if any(options.get(table) is not None and options[table].requires_grad for table in ("cos", "sin")):
        return None
    results = torch.ops.norma.norm.default(*arguments, **options)
    return results[0] if len(results) == 1 else tuple(results)


def has_kernels(*tensors: Tensor | None) -> bool:
    """Whether the kernels take these tensors, and no transform that they lack is at work. module.cpp has its twin."""
    return (
        all(
            type(tensor) in _PLAIN_TYPES
            and (_HAS_CUDA if tensor.is_cuda else tensor.is_cpu)
            and tensor.layout is torch.strided
            and not tensor.is_nested
            and tensor.dim() <= _MAX_RANK
            for tensor in tensors
            if tensor is not None
        )
        and forward_ad._current_level < 0
        and not torch._C._are_functorch_transforms_active()
        and not torch.jit.is_tracing()  # type: ignore[attr-defined]
    )


def is_channels_last(x: Tensor) -> bool:
    """Whether x is dense in that layout, and in that one alone."""
    if x.is_contiguous():
        return False
    return x.is_contiguous(memory_format=torch.channels_last if x.dim() == 4 else torch.channels_last_3d)


def _named(operator: Any, values: tuple[Any, ...]) -> SimpleNamespace:
    arguments = operator.default._schema.arguments
    return SimpleNamespace(
        **{a.name: values[i] if i < len(values) else a.default_value for i, a in enumerate(arguments)}
    )


def _empty_like_x(call: SimpleNamespace, dtype: torch.dtype) -> Tensor:
    x, is_row_norm = call.x, call.kind in ("layer_norm", "rms_norm")
    has_channels = call.dim is not None if is_row_norm else call.kind in ("group_norm", "batch_norm")
    order = [0, *range(2, x.dim()), 1] if has_channels and is_channels_last(x) else list(range(x.dim()))
    return torch.empty_permuted(x.shape, order, dtype=dtype, device=x.device)


def _group_count(call: SimpleNamespace) -> Any:
    shape = call.x.shape
    if call.kind in ("group_norm", "batch_norm"):
        return shape[0] * call.sizes[0] if call.kind == "group_norm" else shape[1]
    if call.kind == "weight_norm":
        return 1 if call.dim is None else shape[call.dim]
    if call.dim is None:
        return math.prod(shape[: len(shape) - max(len(call.sizes), 1)])
    return math.prod(size for axis, size in enumerate(shape) if axis != call.dim % len(shape))


def _fake_forward(*values: Any) -> list[Tensor]:
    call = _named(torch.ops.norma.norm_forward, values)
    # One tensor on the meta device brings a real call here.
    for name, tensor in vars(call).items():
        if isinstance(tensor, Tensor) and tensor.device != call.x.device:
            raise RuntimeError(f"{call.kind}: {name} is on {tensor.device}, but needs to be on {call.x.device} with x")
    dtypes = [call.out_dtype or call.x.dtype] + ([] if call.residual is None else [call.residual.dtype])
    # As `stat_fields_of` in core/backend/norm.hpp.
    fields = 3 + (call.padding_mask is not None) if call.kind in ("layer_norm", "group_norm", "batch_norm") else 1
    size = 0 if call.x.numel() == 0 else _group_count(call) * fields * wide_dtype(call.x.dtype, *dtypes).itemsize
    return [*(_empty_like_x(call, dtype) for dtype in dtypes), call.x.new_empty(size, dtype=torch.uint8)]


def _fake_backward(*values: Any) -> list[Tensor]:
    call = _named(torch.ops.norma.norm_backward, values)
    like_x = {"x": call.x_dtype, "residual": call.sum_dtype, "gate": None if call.gate is None else call.gate.dtype}
    wanted = [(role, getattr(call, role)) for bit, role in enumerate(ROLES) if call.needs >> bit & 1]
    return [_empty_like_x(call, like_x[role]) if role in like_x else t.new_empty(t.shape) for role, t in wanted]


torch.library.register_fake("norma::norm_forward", _fake_forward)
torch.library.register_fake("norma::norm_backward", _fake_backward)

"""Writes everyday_ops.safetensors: PyTorch's results and gradients for the cases of everyday_parity_test.cpp.

With --check, it writes a larger file of random shapes to a temporary folder, and has norma-tests compare with that.
"""

import argparse
import math
import os
import subprocess
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn import functional as F

NAME = "everyday_ops.safetensors"
# In the order of norma::DType.
DTYPES = [torch.double, torch.float, torch.half, torch.bfloat16, torch.long, torch.int, torch.uint8, torch.bool]
SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 20.0, 20.5, -30.0, 100.0, -100.0]


def indices(x: Tensor, axis: int, shape: list[int]) -> Tensor:
    """Scattered indices into that axis, with repeats."""
    count = torch.arange(math.prod(shape))
    return (count * count // 3 % max(x.size(axis), 1)).reshape(shape)


def first_in_order(x: Tensor, k: int, axis: int, descending: bool) -> Tensor:
    """torch.topk leaves the order of ties open."""
    return x.sort(dim=axis, descending=descending, stable=True).values.narrow(axis, 0, k)


CASES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "clamp": lambda a, b: a.clamp(0, 1),
    "clamp low": lambda a, b: a.clamp(0.5),
    "clamp high": lambda a, b: a.clamp(None, 1),
    "clamp crossed": lambda a, b: a.clamp(2, 1),
    "clamp equal": lambda a, b: a.clamp(1, 1),
    "minimum": torch.minimum,
    "maximum": torch.maximum,
    "maximum broadcast": lambda a, b: torch.maximum(a[..., :1], b[0]),
    "logical_and": torch.logical_and,
    "logical_or": torch.logical_or,
    "logical_not": lambda a, b: a.logical_not(),
    "masked_fill": lambda a, b: a.masked_fill(b[0] > 0, 2.5),
    "leaky_relu": lambda a, b: F.leaky_relu(a, 0.2),
    "softplus": lambda a, b: F.softplus(a),
    "binary_cross_entropy": lambda a, b: F.binary_cross_entropy_with_logits(a, (b > 0).to(b.dtype) * 0.75),
    "l1_loss": F.l1_loss,
    "min": lambda a, b: a.amin(),
    "min axes": lambda a, b: a.amin((0, -2), True),
    "min last": lambda a, b: a.amin(-1),
    "var": lambda a, b: a.var(),
    "var axes": lambda a, b: a.var((0, -1), correction=0, keepdim=True),
    "var last": lambda a, b: a.var(-1),
    "var overcorrected": lambda a, b: a.detach().var(0, correction=9),
    "vector_norm": lambda a, b: vector_norm(a),
    "vector_norm axes": lambda a, b: vector_norm(a, dim=(0, -1), keepdim=True),
    "vector_norm of zeros": lambda a, b: vector_norm(a * (b[..., :1] > 0), dim=-1),
    "one_hot": lambda a, b: F.one_hot(indices(a, -1, list(a.shape)), 7),
    "where number": lambda a, b: torch.where(b > 0, 2.5, a),
    "logsumexp": lambda a, b: a.logsumexp(-1),
    "logsumexp axes": lambda a, b: a.logsumexp((0, -2), True),
    "cumsum": lambda a, b: a.cumsum(-1),
    "cumsum inner": lambda a, b: a.cumsum(1),
    "sort": lambda a, b: a.sort(stable=True).values,
    "sort indices": lambda a, b: a.sort(dim=-2, stable=True).indices,
    "sort descending indices": lambda a, b: a.sort(descending=True, stable=True).indices,
    "topk": lambda a, b: first_in_order(a, 2, -1, True),
    "topk smallest": lambda a, b: first_in_order(a, 1, 1, False),
    "unsqueeze": lambda a, b: a.unsqueeze(-1),
    "squeeze": lambda a, b: a[:, :1].squeeze(),
    "squeeze axes": lambda a, b: a[:, :1].squeeze((1, -1)),
    "select": lambda a, b: a.select(-2, -1),
    "split": lambda a, b: a.split(3, -1)[-1],
    "split sizes": lambda a, b: torch.cat(a.split([1, 0, a.size(1) - 1], 1)[::-1], 1),
    "stack": lambda a, b: torch.stack([a, b], -1),
    "slice_scatter": lambda a, b: a.slice_scatter(b[..., 1::2], -1, 1, None, 2),
    "gather": lambda a, b: a.gather(1, indices(a, 1, [a.size(0), 3, *a.shape[2:]])),
    "gather part": lambda a, b: a.gather(-1, indices(a, -1, [1, *a.shape[1:-1], 2])),
    "scatter_add": lambda a, b: a.scatter_add(-1, indices(a, -1, list(a.shape)), b),
    "scatter_add part": lambda a, b: a.scatter_add(1, indices(a, 1, [*a.shape[:-1], 1]), b[..., :1]),
    "flip": lambda a, b: a.flip(-1),
    "flip axes": lambda a, b: a.flip((1, 0)),
    "tril": lambda a, b: a.tril(),
    "tril below": lambda a, b: a.tril(-1),
    "pad": lambda a, b: F.pad(a, (1, 0, 0, 1), value=1),
    "pad crop": lambda a, b: F.pad(a, (-1, 1, 1, -2)),
    "pad reflect": lambda a, b: F.pad(a, (2, 1) + (1, -1) * (a.dim() - 3), "reflect"),
    "nearest": lambda a, b: F.interpolate(a, scale_factor=1.7),
    "nearest size": lambda a, b: F.interpolate(a, 2),
    "linear": lambda a, b: interpolate_linear(a, scale_factor=1.7),
    "linear size": lambda a, b: interpolate_linear(a, size=[2, 7, 1][: a.dim() - 2]),
    "linear corners": lambda a, b: interpolate_linear(a, size=[7, 1, 2][: a.dim() - 2], align_corners=True),
    "cubic": lambda a, b: interpolate_cubic(a, scale_factor=1.7),
    "cubic size": lambda a, b: interpolate_cubic(a, size=[2, 7]),
    "cubic corners": lambda a, b: interpolate_cubic(a, size=[7, 1], align_corners=True),
    "rotary": lambda a, b: rotary(a, *b[0].chunk(2, -1)),
    "linspace": lambda a, b: torch.linspace(0.5, 9.25, a.numel(), dtype=a.dtype),
    "zeros_like": lambda a, b: torch.zeros_like(a),
}


def interpolate_linear(x: Tensor, **options: object) -> Tensor:
    y = F.interpolate(x, mode=["linear", "bilinear", "trilinear"][max(x.dim() - 3, 0)], **options)
    if not x.is_floating_point():
        raise TypeError("Norma interpolates only floats linearly")
    if not x.isfinite().all() and any(old == new for old, new in zip(x.shape[2:], y.shape[2:], strict=True)):
        raise ValueError("Norma leaves an axis alone that keeps its size, where PyTorch makes NaN of 0 * inf")
    return y


def interpolate_cubic(x: Tensor, **options: object) -> Tensor:
    if not x.is_floating_point() or not x.isfinite().all():
        raise TypeError("Norma needs floats, and leaves an axis alone that keeps its size")
    return F.interpolate(x, mode="bicubic", **options)


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """As in Transformers' Llama."""
    if not x.is_floating_point():
        raise TypeError("rotary needs floats")
    first, second = x.chunk(2, -1)
    return x * torch.cat([cos, cos], -1) + torch.cat([-second, first], -1) * torch.cat([sin, sin], -1)


def make_input(kind: str, shape: list[int]) -> Tensor:
    """The floating-point values are exact in every dtype, and have many ties."""
    if kind in ("plain", "special"):
        x = torch.randint(-8, 9, shape).double() / 4
        if kind == "special":
            chosen = torch.tensor(SPECIAL).double()[torch.randint(len(SPECIAL), shape)]
            x = torch.where(torch.rand(shape) < 0.4, chosen, x)
            x.view(-1)[: shape[-1]] = -math.inf
        return x
    dtype = getattr(torch, kind)
    return torch.randint(0 if dtype in (torch.uint8, torch.bool) else -3, 2 if kind == "bool" else 4, shape).to(dtype)


def outcome(case: Callable[[Tensor, Tensor], Tensor], *inputs: Tensor) -> Tensor:
    """One vector: the result's dtype, rank, sizes and values, and then the gradient of each input that gets one."""
    leaves = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    y = case(*leaves)
    if y.requires_grad:
        y.backward((torch.arange(y.numel()) * 3 % 7 - 2.5).reshape(y.shape).to(y.dtype))
    head = torch.tensor([DTYPES.index(y.dtype), y.dim(), *y.shape])
    return torch.cat([x.detach().double().flatten() for x in [head, y, *(x.grad for x in leaves)] if x is not None])


def write(path: Path, inputs: list[tuple[str, list[int]]]) -> None:
    tensors: dict[str, torch.Tensor] = {}
    for number, (kind, shape) in enumerate(inputs):
        a, b = make_input(kind, shape), make_input(kind, shape)
        tensors |= {f"{number} {kind}/a": a, f"{number} {kind}/b": b}
        for name, case in CASES.items():
            try:
                tensors[f"{number} {kind}/{name}"] = outcome(case, a, b)
            except (RuntimeError, IndexError, ValueError, TypeError):
                continue  # The case does not take this input.
    save_file(tensors, path, {"torch": str(torch.__version__)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", type=Path, metavar="NORMA_TESTS")
    program = parser.parse_args().check
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    if not program:
        floats = [("plain", [2, 2, 3, 4]), ("special", [2, 3, 6]), ("plain", []), ("plain", [2, 0])]
        write(Path(__file__).with_name(NAME), [*floats, ("int32", [1, 2, 4]), ("uint8", [2, 3]), ("bool", [2, 3])])
        return
    kinds = ["plain", "plain", "special", "special", "int64", "int32", "uint8", "bool"]
    inputs = [(kind, torch.randint(1, 8, [rank]).tolist()) for rank in range(1, 6) for kind in kinds * 2]
    inputs += [("plain", shape) for shape in ([0], [0, 2, 3], [0, 2, 3, 4], [2, 0, 3], [2, 3, 0])]
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder, NAME), inputs)
        command = [program, "--test-case=everyday: results and gradients*"]
        raise SystemExit(subprocess.run(command, env=os.environ | {"NORMA_PARITY_DIR": folder}).returncode)


if __name__ == "__main__":
    main()

"""Times the peers on the cases of a CSV file, and prints one CSV row for each result.

On a GPU each figure is the median over CUDA-graph replays. Calls rotate over enough inputs and outputs to exceed
the caches. `stream` is an element-wise kernel that moves the fewest bytes the pass needs. Liger, quack and cuDNN are
timed where they can be imported. On the CPU the only peer is PyTorch itself. With --package, it times Norma's own
package for PyTorch in the place of the peers.
"""

import argparse
import csv
import importlib.util
import math
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
import torch.nn.functional as F

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
ROTATE_BYTES = 400 << 20
EPS = 1e-5

Tensors = list[torch.Tensor]
Function = Callable[..., Any]


def cpu_us(calls: list[Function]) -> float:
    times = []
    kept: list[Any] = [None] * len(calls)
    for _ in range(4):
        start = time.perf_counter()
        for index, call in enumerate(calls):
            kept[index] = None
            kept[index] = call()
        times.append((time.perf_counter() - start) * 1e6 / len(calls))
    return statistics.median(times[1:])


def untimed(calls: list[Function]) -> float:
    calls[0]()
    return 0


def replay_us(calls: list[Function]) -> float:
    for call in calls[:2]:
        call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    laps = max(1, 8 // len(calls))
    kept: list[Any] = []
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for _ in range(laps):
            kept.clear()
            kept.extend(call() for call in calls)
    times = []
    for _ in range(11):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1000 / (laps * len(calls)))
    return statistics.median(times[2:])


def masked_instance_norm(x: torch.Tensor, w: torch.Tensor, b: torch.Tensor, pad: torch.Tensor) -> torch.Tensor:
    keep = (~pad)[:, None, :]
    wide = x.float()
    count = keep.sum(-1, keepdim=True)
    mean = (wide * keep).sum(-1, keepdim=True) / count
    var = ((wide - mean).square() * keep).sum(-1, keepdim=True) / count
    return ((wide - mean) * torch.rsqrt(var + EPS) * w[:, None] + b[:, None]).to(x.dtype)


def scaled_to_length(v: torch.Tensor, g: Any, axes: list[int], eps: float) -> torch.Tensor:
    wide = v.float()
    return (wide * (g * torch.rsqrt(wide.square().sum(axes, keepdim=True) + eps))).to(v.dtype)


def problem(
    op: str, shape: list[int], arg: int, dtype: torch.dtype, device: str
) -> tuple[Function, Callable[[], Tensors]]:
    """Returns a function of tensors, and a maker of one set of its inputs."""

    def rand(*size: int) -> torch.Tensor:
        return torch.randn(*size, dtype=dtype, device=device).requires_grad_()

    def channels_last(x: torch.Tensor) -> torch.Tensor:
        return x.contiguous(memory_format=torch.channels_last)

    def padding() -> torch.Tensor:
        return (torch.arange(n)[None] >= torch.randint(n // 2, n + 1, (shape[0], 1))).to(device)

    if op.startswith("add_"):
        norm, make = problem(op.removeprefix("add_"), shape, arg, dtype, device)

        def fused(residual: torch.Tensor, x: torch.Tensor, *parameters: torch.Tensor) -> tuple[Any, torch.Tensor]:
            total = x + residual
            return norm(total, *parameters), total

        return fused, lambda: [rand(*shape), *make()]

    n, c = shape[-1], shape[1]
    problems: dict[str, tuple[Function, Callable[[], Tensors]]] = {
        "layer_norm": (lambda x, w, b: F.layer_norm(x, (n,), w, b, EPS), lambda: [rand(*shape), rand(n), rand(n)]),
        "rms_norm": (lambda x, w: F.rms_norm(x, (n,), w, EPS), lambda: [rand(*shape), rand(n)]),
        "l2_norm": (lambda x: scaled_to_length(x, 1, [-1], 1e-6), lambda: [rand(*shape)]),
        "group_norm": (lambda x, w, b: F.group_norm(x, arg, w, b, EPS), lambda: [rand(*shape), rand(c), rand(c)]),
        "group_norm_silu_channels_last": (
            lambda x, w, b: channels_last(F.silu(F.group_norm(x, arg, w, b, EPS))),
            lambda: [channels_last(rand(*shape).detach()).requires_grad_(), rand(c), rand(c)],
        ),
        "masked_group_norm": (masked_instance_norm, lambda: [rand(*shape), rand(c), rand(c), padding()]),
        "weight_norm": (
            lambda v, g: torch._weight_norm(v, g, arg),
            lambda: [rand(*shape), rand(*[size if axis == arg else 1 for axis, size in enumerate(shape)])],
        ),
    }
    return problems[op]


def liger_peer(op: str, shape: list[int], arg: int) -> Function | None:
    try:
        import liger_kernel.ops as liger
    except ImportError as error:
        print("no Liger:", error, file=sys.stderr)
        return None
    functions: dict[str, Function] = {
        "layer_norm": lambda x, w, b: liger.LigerLayerNormFunction.apply(x, w, b, EPS),
        "rms_norm": lambda x, w: liger.LigerRMSNormFunction.apply(x, w, EPS, 0.0, "gemma", False),
        "add_rms_norm": lambda x, r, w: liger.LigerFusedAddRMSNormFunction.apply(x, r, w, EPS, 0.0, "gemma", False),
        "group_norm": lambda x, w, b: liger.LigerGroupNormFunction.apply(x.flatten(2), w, b, shape[1], arg, EPS).view(
            shape
        ),
    }
    return functions.get(op)


def quack_peer(op: str) -> Function | None:
    try:
        from quack import rmsnorm
    except ImportError as error:
        print("no quack:", error, file=sys.stderr)
        return None
    # Its LayerNorm has no autograd function.
    functions: dict[str, Function] = {
        "rms_norm": lambda x, w: rmsnorm(x, w, eps=EPS),
        "add_rms_norm": lambda r, x, w: rmsnorm(x, w, residual=r, eps=EPS, prenorm=True),
    }
    return functions.get(op)


def package_function(op: str, shape: list[int], arg: int) -> Function:
    from norma_torch import functional as norma

    n = shape[-1]
    functions: dict[str, Function] = {
        "layer_norm": lambda x, w, b: norma.layer_norm(x, n, w, b, EPS),
        "rms_norm": lambda x, w: norma.rms_norm(x, n, w, EPS),
        "add_layer_norm": lambda r, x, w, b: norma.add_layer_norm(x, r, n, w, b, EPS),
        "add_rms_norm": lambda r, x, w: norma.add_rms_norm(x, r, n, w, EPS),
        "l2_norm": norma.l2_norm,
        "group_norm": lambda x, w, b: norma.group_norm(x, arg, w, b, EPS),
        "group_norm_silu_channels_last": lambda x, w, b: norma.group_norm(x, arg, w, b, EPS, activation="silu"),
        "masked_group_norm": lambda x, w, b, pad: norma.group_norm(x, shape[1], w, b, EPS, padding_mask=pad),
        "weight_norm": lambda v, g: norma.weight_norm(v, g, arg),
    }
    return functions[op]


def peers(op: str, shape: list[int], arg: int, fn: Function, on_gpu: bool) -> dict[str, Function]:
    found: dict[str, Function] = {"torch": partial(F.normalize, dim=-1) if op == "l2_norm" else fn}
    if not on_gpu:
        return found
    if op == "weight_norm":
        fn = partial(scaled_to_length, axes=[axis for axis in range(len(shape)) if axis != arg], eps=0)
    found["compile"] = torch.compile(fn, dynamic=False)
    if liger := liger_peer(op, shape, arg):
        found["liger"] = liger
    if quack := quack_peer(op):
        found["quack"] = quack
    if op in ("layer_norm", "rms_norm") and importlib.util.find_spec("cudnn"):
        from cudnn_peer import row_norm

        found["cudnn"] = row_norm(op == "layer_norm", EPS)
    return found


def results(fn: Function, inputs: Tensors) -> Tensors:
    value = fn(*inputs)
    return list(value) if isinstance(value, tuple) else [value]


def time_peer(fn: Function, sets: list[Tensors], reference: torch.Tensor, timer: Function) -> tuple[float, float]:
    outs = [[y for y in results(fn, inputs) if y.requires_grad] for inputs in sets]
    error = ((outs[0][0].float() - reference).norm() / reference.norm()).item()
    if not error < 2e-2:
        raise ArithmeticError(f"wrong result, relative error {error:.2g}")
    dys = [torch.randn_like(y) for y in outs[0]]
    forward = timer([lambda i=i: [y.detach() for y in results(fn, i)] for i in sets])
    backward = timer(
        [
            partial(torch.autograd.grad, ys, [t for t in i if t.requires_grad], [d.clone() for d in dys], True)
            for i, ys in zip(sets, outs, strict=True)
        ]
    )
    return forward, backward


def time_stream(op: str, sets: list[Tensors], timer: Function) -> tuple[float, float]:
    xs = [inputs[0].detach() for inputs in sets]
    one_in = timer([x.neg for x in xs])
    two_in = timer([partial(torch.add, x, x.clone()) for x in xs])
    if op.startswith("add_"):  # four tensors move in each pass
        return 2 * one_in, two_in * 4 / 3
    return one_in, two_in


def time_case(case: dict[str, str], timer: Function, on_gpu: bool, package: bool) -> None:
    op, dtype, arg = case["op"], DTYPES[case["dtype"]], int(case["arg"] or 0)
    shape = [int(size) for size in case["shape"].split("x")]
    key = ",".join(case[column] for column in ("op", "shape", "arg", "dtype"))
    torch._dynamo.reset()
    fn, make = problem(op, shape, arg, dtype, "cuda" if on_gpu else "cpu")
    first = make()
    copies = min(64, max(2, ROTATE_BYTES // (math.prod(shape) * dtype.itemsize)))
    sets = [[t.detach().clone().requires_grad_(t.requires_grad) for t in first] for _ in range(copies)]
    with torch.no_grad():
        reference = results(fn, [t.float() if t.is_floating_point() else t for t in first])[0]
    if on_gpu:
        print("{},stream,{:.2f},{:.2f},".format(key, *time_stream(op, sets, timer)))
    timed = {"norma_torch": package_function(op, shape, arg)} if package else peers(op, shape, arg, fn, on_gpu)
    for name, peer in timed.items():
        try:
            print("{},{},{:.2f},{:.2f},".format(key, name, *time_peer(peer, sets, reference, timer)), flush=True)
        except Exception as error:  # a peer that refuses a case is a result
            print(f"{key},{name},,," + " ".join(str(error).replace(",", " ").split())[:70], flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--shard", default="0/1", help="I/N takes every Nth case, starting with number I")
    parser.add_argument("--compile-only", action="store_true", help="fill the compilers' caches; the times are 0")
    parser.add_argument("--package", action="store_true", help="time norma_torch")
    args = parser.parse_args()
    index, count = map(int, args.shard.split("/"))
    on_gpu = args.device == "cuda"
    torch._functorch.config.donated_buffer = False
    timer: Function = replay_us if on_gpu else cpu_us
    if args.compile_only:
        timer = untimed
    if on_gpu:
        torch.cuda.set_stream(torch.cuda.Stream())
    print("op,shape,arg,dtype,peer,fwd_us,bwd_us,note")
    with open(args.cases) as file:
        for case in list(csv.DictReader(file))[index::count]:
            time_case(case, timer, on_gpu, args.package)
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()

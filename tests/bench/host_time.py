"""Prints the host's time for a small RMSNorm in PyTorch, in µs: forward, and forward with backward.

The kernel is so short that a GPU never falls behind. On the CPU its time is included, so take a tiny shape there.
Liger is timed on a GPU if it can be imported.
"""

import argparse
import importlib.util
import timeit
from collections.abc import Callable

import norma_torch
import torch

Call = Callable[[], object]


def microseconds(calls: list[Call]) -> list[float]:
    """The best of 15 laps of 200 calls. The calls take turns, so that a busy spell of the host hits them all."""
    laps = [[timeit.timeit(call, number=200) * 5000 for call in calls] for _ in range(15)]
    return [min(times) for times in zip(*laps, strict=True)]


def passes(norm: torch.nn.Module, x: torch.Tensor, dy: torch.Tensor) -> tuple[Call, Call]:
    leaves = (x, *norm.to(x).parameters())
    return lambda: norm(x), lambda: torch.autograd.grad(norm(x), leaves, dy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shape", default="32x4096")
    arguments = parser.parse_args()
    shape = [int(size) for size in arguments.shape.split("x")]
    x, dy = (torch.randn(shape, device=arguments.device, dtype=torch.bfloat16) for _ in range(2))
    x.requires_grad_()
    norms = {"torch": torch.nn.RMSNorm(shape[-1]), "norma_torch": norma_torch.RMSNorm(shape[-1])}
    if x.is_cuda and importlib.util.find_spec("liger_kernel"):
        from liger_kernel.transformers import LigerRMSNorm

        norms["liger"] = LigerRMSNorm(shape[-1], in_place=False)
    times = iter(microseconds([call for norm in norms.values() for call in passes(norm, x, dy)]))
    for name in norms:
        print(f"{name}: {next(times):.1f}, with backward {next(times):.1f}")


if __name__ == "__main__":
    main()

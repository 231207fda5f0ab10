"""Prints the host's time for small norms in PyTorch, before and after `swap`, in µs: forward, and with backward.

The kernel is so short that a GPU never falls behind. On the CPU its time is included, so take a tiny shape there.
"""

import argparse
import copy
import timeit
from collections.abc import Callable

import norma_torch
import torch
from torch import nn

Call = Callable[[], object]


def microseconds(calls: list[Call]) -> list[float]:
    """The best of 150 laps of 20 calls. The calls take turns, so that a busy spell of the host hits them all."""
    laps = [[timeit.timeit(call, number=20) * 50000 for call in calls] for _ in range(150)]
    return [min(times) for times in zip(*laps, strict=True)]


def passes(norm: nn.Module, x: torch.Tensor, dy: torch.Tensor) -> tuple[Call, Call]:
    leaves = (x, *norm.parameters())
    return lambda: norm(x), lambda: torch.autograd.grad(norm(x), leaves, dy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shape", default="32x4096", help="rows x channels")
    arguments = parser.parse_args()
    rows, width = map(int, arguments.shape.split("x"))
    x, dy = (torch.randn(rows, width, device=arguments.device) for _ in range(2))
    x.requires_grad_()
    print("norm,forward,forward swapped,both,both swapped")
    for norm in (nn.LayerNorm(width), nn.RMSNorm(width), nn.GroupNorm(8, width), nn.BatchNorm1d(width)):
        swapped = copy.deepcopy(norm.to(x.device))
        norma_torch.swap(swapped)
        times = microseconds(
            [call for pair in zip(*(passes(m, x, dy) for m in (norm, swapped)), strict=True) for call in pair]
        )
        print(type(norm).__name__, *(f"{time:.1f}" for time in times), sep=",")


if __name__ == "__main__":
    main()

"""Prints the host's time for a small RMSNorm in PyTorch, in µs: forward, and forward with backward.

The kernel is so short that a GPU never falls behind. On the CPU its time is included, so take a tiny shape there.
"""

import argparse
import timeit
from collections.abc import Callable

import norma_torch
import torch


def microseconds(call: Callable[[], object]) -> float:
    """The best of 20 laps of 500 calls."""
    return min(timeit.repeat(call, number=500, repeat=20)) * 2000


def report(name: str, norm: torch.nn.Module, x: torch.Tensor, dy: torch.Tensor) -> None:
    leaves = (x, *norm.parameters())
    both = microseconds(lambda: torch.autograd.grad(norm(x), leaves, dy))
    print(f"{name}: {microseconds(lambda: norm(x)):.1f}, with backward {both:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shape", default="32x4096")
    arguments = parser.parse_args()
    shape = [int(size) for size in arguments.shape.split("x")]
    x, dy = (torch.randn(shape, device=arguments.device, dtype=torch.bfloat16) for _ in range(2))
    x.requires_grad_()
    for name, module in (("torch", torch.nn.RMSNorm), ("norma_torch", norma_torch.RMSNorm)):
        report(name, module(shape[-1], device=x.device, dtype=x.dtype), x, dy)


if __name__ == "__main__":
    main()

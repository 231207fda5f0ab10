"""Times PyTorch on the cases of forms.cpp, in µs. On a GPU it also times torch.compile."""

import argparse
from collections.abc import Callable

import peers
import torch
import torch._functorch.config
import torch.nn.functional as F
from peers import Function, Tensors
from torch import Tensor


def rms(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight)


def rotated(y: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = y.split(y.shape[-1] // 2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(y.dtype)


def modulated(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return torch.addcmul(shift, F.layer_norm(x, [x.shape[-1]]), scale + 1)


def added_and_modulated(
    x: Tensor, residual: Tensor, scale: Tensor, shift: Tensor, factor: Tensor
) -> tuple[Tensor, Tensor]:
    """The sum is a result too, as in Norma, and no gradient is timed through it."""
    total = torch.addcmul(residual, x, factor)
    return modulated(total, scale, shift), total.detach()


def cases(device: str) -> dict[str, tuple[Callable[[], Tensors], Function]]:
    def draw(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=device)

    def batch(samples: int, *shape: int) -> Tensor:
        return draw(samples if device == "cuda" else samples // 4, *shape)

    def last(*shape: int) -> Tensor:
        return batch(*shape).to(memory_format=torch.channels_last)

    def queries() -> Tensors:
        return [batch(8, 2048, 48, 128).narrow(2, 0, 32), draw(128)]

    def with_wide_parameters(x: Tensor) -> Tensors:
        return [x, *draw(2, x.shape[1], dtype=torch.float32)]

    def batch_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.batch_norm(x, None, None, weight, bias, True)

    angles = draw(2048, 1, 64, dtype=torch.float32)
    cos, sin = angles.cos(), angles.sin()
    return {
        "strided_rms_norm": (queries, rms),
        "strided_rms_norm_rotary": (queries, lambda x, w: rotated(rms(x, w), cos, sin)),
        "modulated_layer_norm": (lambda: [batch(4, n, 3072) for n in (4096, 1, 1)], modulated),
        "scaled_add_modulated_layer_norm": (
            lambda: [batch(4, n, 3072) for n in (4096, 4096, 1, 1, 1)],
            added_and_modulated,
        ),
        "rms_norm_then_gate": (
            lambda: [batch(524288, 128), batch(524288, 128), draw(128)],
            lambda x, gate, w: F.silu(gate) * rms(x, w),
        ),
        "gate_then_rms_norm": (
            lambda: [batch(16384, 4096), batch(16384, 4096), draw(4096)],
            lambda x, gate, w: rms(F.silu(gate) * x, w),
        ),
        "rms_norm_silu": (lambda: [batch(399360, 192), draw(192)], lambda x, w: F.silu(rms(x, w))),
        "group_norm_silu_channels_last": (
            lambda: [last(32, 320, 64, 64), *draw(2, 320)],
            lambda x, w, b: F.silu(F.group_norm(x, 32, w, b)).to(memory_format=torch.channels_last),
        ),
        "modulated_group_norm_silu_channels_last": (
            lambda: [last(32, 320, 64, 64), *draw(2, 320), batch(32, 320, 1, 1), batch(32, 320, 1, 1)],
            lambda x, w, b, scale, shift: F.silu(torch.addcmul(shift, F.group_norm(x, 32, w, b), scale + 1)).to(
                memory_format=torch.channels_last
            ),
        ),
        "layer_norm_over_channels": (
            lambda: [batch(128, 96, 56, 56), *draw(2, 96)],
            lambda x, w, b: F.layer_norm(x.movedim(1, -1), [96], w, b).movedim(-1, 1).contiguous(),
        ),
        "batch_norm": (lambda: with_wide_parameters(batch(128, 256, 56, 56)), batch_norm),
        "batch_norm_channels_last": (lambda: with_wide_parameters(last(128, 256, 56, 56)), batch_norm),
        "batch_norm_channels_last_14x14": (lambda: with_wide_parameters(last(256, 1024, 14, 14)), batch_norm),
    }


def settled_cpu_us(calls: list[Function]) -> float:
    """glibc takes several calls to begin reusing a large result's memory."""
    return min(peers.cpu_us(calls) for _ in range(3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    device = parser.parse_args().device
    torch._functorch.config.donated_buffer = False
    if device == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())
    print("op,shape,arg,dtype,peer,fwd_us,bwd_us,note")
    for name, (make, function) in cases(device).items():
        sets = [[t.detach().requires_grad_() for t in make()] for _ in range(4 if device == "cuda" else 1)]
        reference = peers.results(function, sets[0])[0].detach().float()
        found = {"torch": function} | ({"compile": torch.compile(function, dynamic=False)} if device == "cuda" else {})
        for peer, call in found.items():
            times = peers.time_peer(call, sets, reference, peers.replay_us if device == "cuda" else settled_cpu_us)
            print("{},,,bf16,{},{:.1f},{:.1f},".format(name, peer, *times), flush=True)


if __name__ == "__main__":
    main()

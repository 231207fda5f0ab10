"""Times a step of a library's model with PyTorch's norms and after `swap`, in alternating laps of one process."""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import diffusers
import norma_torch
import timm
import torch
import transformers
from torch import nn
from torch.nn import functional

LAST = torch.channels_last
# A model, and what a step computes with it or with a copy of it.
Case = tuple[nn.Module, Callable[[Any], torch.Tensor]]


def qwen3() -> Case:
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8}
    config = transformers.Qwen3Config(
        vocab_size=32768, num_hidden_layers=6, head_dim=128, tie_word_embeddings=True, use_cache=False, **sizes
    )
    ids = torch.randint(config.vocab_size, (4, 2048))
    return transformers.Qwen3ForCausalLM(config).bfloat16(), lambda model: model(ids, labels=ids).loss


def bert() -> Case:
    ids, labels = torch.randint(1000, (32, 128)), torch.randint(2, (32,))
    classifier = transformers.BertForSequenceClassification(transformers.BertConfig())
    return classifier, lambda model: model(ids, labels=labels).loss


def from_timm(name: str, layout: torch.memory_format) -> Case:
    x, labels = torch.randn(128, 3, 224, 224).to(memory_format=layout), torch.randint(1000, (128,))
    return timm.create_model(name).to(memory_format=layout), lambda model: functional.cross_entropy(model(x), labels)


def denoising(denoiser: nn.Module, x: torch.Tensor, condition: torch.Tensor) -> Case:
    times = torch.randint(1000, (len(x),))
    return denoiser, lambda model: functional.mse_loss(model(x, times, condition).sample.float(), x)


def dit() -> Case:
    return denoising(
        diffusers.DiTTransformer2DModel(num_layers=6), torch.randn(64, 4, 32, 32), torch.randint(1000, (64,))
    )


def unet() -> Case:
    denoiser = diffusers.UNet2DConditionModel(cross_attention_dim=768, layers_per_block=1).to(memory_format=LAST)
    return denoising(denoiser, torch.randn(4, 4, 64, 64).to(memory_format=LAST), torch.randn(4, 77, 768))


def decoder() -> Case:
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    whole = diffusers.AutoencoderKL(block_out_channels=[128, 256, 512, 512], layers_per_block=2, **blocks)
    half = nn.Sequential(whole.post_quant_conv, whole.decoder).to(torch.bfloat16, memory_format=LAST)
    latents = torch.randn(1, 4, 128, 128).to(torch.bfloat16, memory_format=LAST)
    return half.eval().requires_grad_(False), lambda model: model(latents).float().mean()


CASES: dict[str, Callable[[], Case]] = {make.__name__: make for make in (qwen3, bert, dit, unet, decoder)}
CASES["vit"] = lambda: from_timm("vit_base_patch16_224", torch.contiguous_format)
CASES["resnet50"] = lambda: from_timm("resnet50", LAST)


def lap_timer(model: nn.Module, loss_of: Callable[[Any], torch.Tensor], compiles: bool) -> Callable[[], float]:
    """A model in f32 runs under autocast, and one that is frozen only runs forward."""
    weight = next(model.parameters())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    called = torch.compile(model) if compiles else model

    def lap() -> float:
        start = time.perf_counter()
        with torch.autocast(weight.device.type, torch.bfloat16, enabled=weight.dtype is torch.float32):
            loss = loss_of(called)
        if loss.requires_grad:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.get_device_module(weight.device).synchronize()
        return 1e3 * (time.perf_counter() - start)

    return lap


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=CASES)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--laps", type=int, default=10, help="that count, after three of warm-up")
    arguments = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    with torch.device(arguments.device):
        original, loss_of = CASES[arguments.model]()
    swapped = copy.deepcopy(original.to(arguments.device))
    norma_torch.swap(swapped)
    timers = [lap_timer(model, loss_of, arguments.compile) for model in (original, swapped)]
    laps = [[timer() for timer in timers] for _ in range(3 + arguments.laps)][3:]
    before, after = map(statistics.median, zip(*laps, strict=True))
    print(
        f"{arguments.model}: {before:.1f} ms, and {after:.1f} after swap, which is {before / after:.2f} times as fast"
    )


if __name__ == "__main__":
    main()

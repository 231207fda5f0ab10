"""PyTorch's twins of vision_models.hpp."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

CLASSES, WIDTH, DEPTH = 1000, 768, 12


class BaseBlock(nn.Module):
    def __init__(self, affine: bool) -> None:
        super().__init__()
        self.n1, self.n2 = (nn.LayerNorm(WIDTH, elementwise_affine=affine) for _ in range(2))
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def attend(self, x: Tensor, causal: bool = False) -> Tensor:
        q, k, v = (part.unflatten(2, (-1, 64)).transpose(1, 2) for part in self.qkv(x).chunk(3, 2))
        return self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2).flatten(2))


class Vit(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, WIDTH, 16, 16)
        self.first, self.places = (nn.Parameter(0.02 * torch.randn(1, count, WIDTH)) for count in (1, 197))
        self.blocks = nn.ModuleList(BaseBlock(True) for _ in range(DEPTH))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        x = torch.cat([self.first.expand(len(images), -1, -1), self.patches(images).flatten(2).mT], 1) + self.places
        for block in self.blocks:
            x = x + block.attend(block.n1(x))
            x = x + block.down(functional.gelu(block.up(block.n2(x))))
        return self.head(self.norm(x)[:, 0])


class Dit(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Conv2d(4, WIDTH, 2, 2)
        self.places = nn.Buffer(0.02 * torch.randn(1, 256, WIDTH))
        self.frequencies = nn.Buffer(torch.exp(torch.arange(128) * (-math.log(1e4) / 128)))
        self.time = nn.Sequential(nn.Linear(256, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH))
        self.classes = nn.Embedding(CLASSES, WIDTH)
        self.blocks = nn.ModuleList(BaseBlock(False) for _ in range(DEPTH))
        self.factors = nn.ModuleList(nn.Linear(WIDTH, 6 * WIDTH) for _ in range(DEPTH))
        self.norm = nn.LayerNorm(WIDTH, elementwise_affine=False)
        self.last_factors, self.head = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, 16)

    def forward(self, latents: Tensor, times: Tensor, labels: Tensor) -> Tensor:
        angles = times[:, None] * self.frequencies
        condition = self.time(torch.cat([angles.cos(), angles.sin()], 1)) + self.classes(labels)
        x = self.patches(latents).flatten(2).mT.contiguous() + self.places
        for block, factors in zip(self.blocks, self.factors, strict=True):
            m = factors(functional.silu(condition))[:, None].split(WIDTH, 2)
            x = x + m[2] * block.attend(block.n1(x) * (1 + m[1]) + m[0])
            x = x + m[5] * block.down(functional.gelu(block.up(block.n2(x) * (1 + m[4]) + m[3]), approximate="tanh"))
        shift, scale = self.last_factors(functional.silu(condition))[:, None].split(WIDTH, 2)
        pixels = self.head(self.norm(x) * (1 + scale) + shift).reshape(-1, 16, 16, 2, 2, 4)
        return pixels.permute(0, 5, 1, 3, 2, 4).reshape(latents.shape)


def normalised_conv(inputs: int, outputs: int, kernel: int, stride: int = 1, relu: bool = True) -> list[nn.Module]:
    layers = [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs)]
    return [*layers, nn.ReLU(inplace=True)] if relu else layers


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *normalised_conv(inputs, width, 1),
            *normalised_conv(width, width, 3, stride),
            *normalised_conv(width, 4 * width, 1, relu=False),
        )
        keeps_width = inputs == 4 * width
        self.shortcut = nn.Sequential(*([] if keeps_width else normalised_conv(inputs, 4 * width, 1, stride, False)))

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(self.branch(x) + self.shortcut(x), inplace=True)


def resnet50() -> nn.Module:
    layers, inputs = [*normalised_conv(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)], 64
    for width, depth in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for i in range(depth):
            layers.append(Bottleneck(inputs, width, 2 if i == 0 and width > 64 else 1))
            inputs = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2048, CLASSES))

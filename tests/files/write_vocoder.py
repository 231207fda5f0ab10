"""Writes vocoder.safetensors: a block of a HiFi-GAN generator in f64, with PyTorch's result and gradients.

It also has a 2-D transposed convolution that uses every option. Run it in this folder.
"""

import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.functional import conv_transpose2d, leaky_relu
from torch.nn.utils.parametrizations import weight_norm


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up = weight_norm(nn.ConvTranspose1d(6, 3, 8, stride=4, padding=2))
        self.near = weight_norm(nn.Conv1d(3, 3, 3, padding=1))
        self.far = weight_norm(nn.Conv1d(3, 3, 3, padding=3, dilation=3))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.up(leaky_relu(x, 0.1))
        return torch.tanh(x + self.near(leaky_relu(self.far(leaky_relu(x, 0.1)), 0.1)))


torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
block = Block()
with torch.no_grad():
    for parameter in block.parameters():
        parameter.mul_(0.5 + torch.rand_like(parameter))
x = torch.randn(2, 6, 5, requires_grad=True)
y = block(x)
(y * y).sum().backward()

tensors = {"x": x, "y": y, "grad.x": x.grad}
for name, parameter in block.named_parameters():
    name = name.replace("parametrizations.weight.original0", "weight_g")
    name = name.replace("parametrizations.weight.original1", "weight_v")
    tensors |= {name: parameter, f"grad.{name}": parameter.grad}

image, weight, bias = torch.randn(1, 4, 2, 3), torch.randn(4, 1, 3, 2), torch.randn(2)
result = conv_transpose2d(image, weight, bias, (3, 1), (2, 1), output_padding=(1, 2), groups=2, dilation=(2, 3))
tensors |= {"plane.x": image, "plane.weight": weight, "plane.bias": bias, "plane.y": result}
save_file({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, "vocoder.safetensors")

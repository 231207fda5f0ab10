"""cuDNN's LayerNorm and RMSNorm as PyTorch functions, through the package nvidia-cudnn-frontend."""

from collections.abc import Callable
from typing import Any

import cudnn
import torch

HANDLE = cudnn.create_handle()
# Takes a graph and its inputs, and adds the operation.
Define = Callable[..., list[Any]]


class Plan:
    """One operation, built for the shapes and dtypes of the given tensors."""

    def __init__(self, define: Define, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        wide = cudnn.data_type.FLOAT
        self.graph = cudnn.pygraph(handle=HANDLE, intermediate_data_type=wide, compute_data_type=wide)
        self.ports = [self.graph.tensor_like(tensor.detach()) for tensor in inputs]
        made = [port for port in define(self.graph, *self.ports) if port is not None]
        for port, tensor in zip(made, outputs, strict=True):
            port.set_output(True).set_data_type(tensor.dtype)
        self.ports += made
        self.graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        self.workspace = torch.empty(self.graph.get_workspace_size(), dtype=torch.uint8, device="cuda")

    def run(self, tensors: list[torch.Tensor]) -> None:
        cudnn.set_stream(handle=HANDLE, stream=torch.cuda.current_stream().cuda_stream)
        bound = {port: tensor.detach() for port, tensor in zip(self.ports, tensors, strict=True)}
        self.graph.execute(bound, self.workspace, handle=HANDLE)


def row_norm(centred: bool, eps: float) -> Callable[..., torch.Tensor]:
    """Returns a function of (x, weight, bias) or of (x, weight), for x of one shape."""
    plans: dict[Define, Plan] = {}
    epsilon = torch.full((1, 1, 1, 1), eps)
    training = cudnn.norm_forward_phase.TRAINING

    def run(define: Define, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        if define not in plans:
            plans[define] = Plan(define, inputs, outputs)
        plans[define].run(inputs + outputs)

    def define_forward(graph: Any, e: Any, x: Any, weight: Any, bias: Any = None) -> list[Any]:
        operation = graph.layernorm if centred else graph.rmsnorm
        return operation(norm_forward_phase=training, input=x, scale=weight, bias=bias, epsilon=e)

    def define_backward(graph: Any, dy: Any, x: Any, weight: Any, *stats: Any) -> list[Any]:
        if centred:
            return graph.layernorm_backward(grad=dy, input=x, scale=weight, mean=stats[0], inv_variance=stats[1])
        return graph.rmsnorm_backward(grad=dy, input=x, scale=weight, inv_variance=stats[0], has_dbias=False)

    def four_axes(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.view(-1, tensor.shape[-1], 1, 1)

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, x: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
            y = torch.empty_like(x)
            stats = [torch.empty(len(four_axes(x)), 1, 1, 1, device=x.device) for _ in range(1 + centred)]
            run(define_forward, [epsilon, *map(four_axes, (x, *parameters))], [four_axes(y), *stats])
            context.save_for_backward(x, parameters[0], *stats)
            return y

        @staticmethod
        def backward(context: Any, dy: torch.Tensor) -> tuple[torch.Tensor, ...]:
            x, weight, *stats = context.saved_tensors
            grads = [torch.empty_like(tensor) for tensor in [x] + [weight] * (1 + centred)]
            run(define_backward, [*map(four_axes, (dy, x, weight)), *stats], [*map(four_axes, grads)])
            return tuple(grads)

    return Function.apply

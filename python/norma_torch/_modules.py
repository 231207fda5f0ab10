"""Subclasses of torch.nn's modules. `swap` gives them to modules that exist, so their options have class defaults."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import batchnorm, instancenorm, module
from torch.nn.utils import parametrizations
from typing_extensions import Unpack

from . import functional
from ._operator import has_kernels
from ._rows import Activation, RowOptions, row_norm


class _RowOptions:
    memory_efficient = False

    def __init__(self, *args: Any, memory_efficient: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.memory_efficient = memory_efficient


class _WithActivation:
    activation: Activation = None

    def __init__(self, *args: Any, activation: Activation = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.activation = activation


class LayerNorm(_RowOptions, nn.LayerNorm):
    """`nn.LayerNorm`, with the keyword `memory_efficient`. A call takes the keywords of `functional.layer_norm`."""

    def forward(self, input: Tensor, **options: Unpack[RowOptions]) -> Tensor:
        if self.memory_efficient:
            options.setdefault("memory_efficient", True)
        return row_norm("layer_norm", input, None, self.normalized_shape, self.weight, self.bias, self.eps, **options)[
            0
        ]


class RMSNorm(_RowOptions, nn.RMSNorm):
    """`nn.RMSNorm`, with the keyword `memory_efficient`. A call takes the keywords of `functional.rms_norm`."""

    def forward(self, x: Tensor, **options: Unpack[RowOptions]) -> Tensor:
        if self.memory_efficient:
            options.setdefault("memory_efficient", True)
        return row_norm("rms_norm", x, None, self.normalized_shape, self.weight, None, self.eps, **options)[0]


class GroupNorm(_WithActivation, nn.GroupNorm):
    """`nn.GroupNorm`, with the keyword `activation`. A call takes the keywords of `functional.group_norm`."""

    def forward(self, input: Tensor, **options: Any) -> Tensor:
        options.setdefault("activation", self.activation)
        return functional.group_norm(input, self.num_groups, self.weight, self.bias, self.eps, **options)


class _RunningStatistics(batchnorm._NormBase):
    """In 16 bits, a running statistic would stall where its steps round to nothing. So it has a twin in f32."""

    _unrounded: Tensor | None = None

    def _tracking(self, input: Tensor, normalise: Callable[[Tensor | None, Tensor | None], Tensor]) -> Tensor:
        """The result of `normalise`, which updates the mean and the variance that it gets."""
        mean, variance = self.running_mean, self.running_var
        if mean is None or variance is None or mean.dtype.itemsize > 2:
            return normalise(mean, variance)
        if not has_kernels(input, self.weight, self.bias, mean) or input.numel() == 0:
            return normalise(mean, variance)  # PyTorch's, which needs the parameters' dtype
        rounded, twin = torch.stack((mean, variance)), self._unrounded
        if twin is None or twin.device != rounded.device or twin.shape != rounded.shape:
            twin = self._unrounded = rounded.float()
        # A value that was loaded or reset since the last call replaces its twin's.
        wide = torch.where(twin.to(rounded.dtype) == rounded, twin, rounded)
        y = normalise(wide[0], wide[1])
        for target, source in ((twin, wide), (mean, wide[0]), (variance, wide[1])):
            target.data.copy_(source)
        return y


class _BatchNorm(_WithActivation, _RunningStatistics, batchnorm._BatchNorm):
    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        tracks = self.training and self.track_running_stats
        momentum = self.momentum or 0.0
        if tracks and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            if self.momentum is None:
                momentum = 1 / float(self.num_batches_tracked)

        def normalise(mean: Tensor | None, variance: Tensor | None) -> Tensor:
            measures = self.training or (mean is None and variance is None)
            return functional.batch_norm(
                input, mean, variance, self.weight, self.bias, measures, momentum, self.eps, activation=self.activation
            )

        if tracks:
            return self._tracking(input, normalise)
        return normalise(None, None) if self.training else normalise(self.running_mean, self.running_var)


class BatchNorm1d(_BatchNorm, nn.BatchNorm1d):
    """`nn.BatchNorm1d`, with the keyword `activation`."""


class BatchNorm2d(_BatchNorm, nn.BatchNorm2d):
    """`nn.BatchNorm2d`, with the keyword `activation`."""


class BatchNorm3d(_BatchNorm, nn.BatchNorm3d):
    """`nn.BatchNorm3d`, with the keyword `activation`."""


class _InstanceNorm(_RunningStatistics, instancenorm._InstanceNorm):
    def _apply_instance_norm(self, input: Tensor) -> Tensor:
        measures = self.training or not self.track_running_stats

        def normalise(mean: Tensor | None, variance: Tensor | None) -> Tensor:
            momentum = self.momentum or 0.0
            return functional.instance_norm(input, mean, variance, self.weight, self.bias, measures, momentum, self.eps)

        return self._tracking(input, normalise) if measures else normalise(self.running_mean, self.running_var)


class InstanceNorm1d(_InstanceNorm, nn.InstanceNorm1d):
    """`nn.InstanceNorm1d`."""


class InstanceNorm2d(_InstanceNorm, nn.InstanceNorm2d):
    """`nn.InstanceNorm2d`."""


class InstanceNorm3d(_InstanceNorm, nn.InstanceNorm3d):
    """`nn.InstanceNorm3d`."""


class _WeightNorm(parametrizations._WeightNorm):
    """The parametrization that `torch.nn.utils.parametrizations.weight_norm` registers."""

    def forward(self, weight_g: Tensor, weight_v: Tensor) -> Tensor:
        return functional.weight_norm(weight_v, weight_g, self.dim)


class Sequential(nn.Sequential):
    """`nn.Sequential`, which runs a `GroupNorm` and the SiLU after it as one kernel while neither has a hook."""

    def forward(self, input: Any) -> Any:
        layers, index = list(self), 0
        while index < len(layers):
            pair = layers[index : index + 2]
            if len(pair) == 2 and can_fuse(*pair) and not _has_hooks(pair[0]) and not _has_hooks(pair[1]):
                input, index = pair[0](input, activation="silu"), index + 2
            else:
                input, index = pair[0](input), index + 1
        return input


def can_fuse(norm: nn.Module, activation: nn.Module) -> bool:
    """Whether these are a plain GroupNorm of Norma's and a plain SiLU."""
    return (
        type(norm).forward is GroupNorm.forward
        and norm.activation is None
        and type(activation).forward is nn.SiLU.forward
        and "forward" not in norm.__dict__
        and "forward" not in activation.__dict__
    )


def _has_hooks(layer: nn.Module) -> bool:
    return bool(
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or module._global_forward_hooks
        or module._global_forward_pre_hooks
        or module._global_backward_hooks
        or module._global_backward_pre_hooks
    )

"""Subclasses of torch.nn's modules, with Norma's options. These have class defaults, for pickles that lack them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import batchnorm, instancenorm
from torch.nn.utils import parametrizations
from typing_extensions import Unpack

from . import _fusion, functional
from ._activated import Activated
from ._formulas import Activation
from ._operator import has_kernels
from .functional import RowOptions


class _RowOptions:
    memory_efficient = False

    def __init__(self, *args: Any, memory_efficient: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.memory_efficient = memory_efficient


class LayerNorm(_RowOptions, nn.LayerNorm):
    """`nn.LayerNorm`, with the keyword `memory_efficient`. A call takes the keywords of `functional.layer_norm`."""

    def forward(self, input: Tensor, **options: Unpack[RowOptions]) -> Tensor:
        if self.memory_efficient:
            options.setdefault("memory_efficient", True)
        return functional.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps, **options)


class RMSNorm(_RowOptions, nn.RMSNorm):
    """`nn.RMSNorm`, with the keyword `memory_efficient`. A call takes the keywords of `functional.rms_norm`."""

    def forward(self, x: Tensor, **options: Unpack[RowOptions]) -> Tensor:
        if self.memory_efficient:
            options.setdefault("memory_efficient", True)
        return functional.rms_norm(x, self.normalized_shape, self.weight, self.eps, **options)


class GroupNorm(nn.GroupNorm):
    """`nn.GroupNorm`, with the keyword `activation`. A call takes the keywords of `functional.group_norm`."""

    activation: Activation = None

    def __init__(self, *args: Any, activation: Activation = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.activation = activation

    def forward(self, input: Tensor, **options: Any) -> Tensor:
        options.setdefault("activation", self.activation)
        return functional.group_norm(input, self.num_groups, self.weight, self.bias, self.eps, **options)

    def _start(self, input: Tensor, **options: Any) -> Any:
        return self.forward(input, **options) if options or self.activation else _fusion.Deferred(self._finish, input)

    def _finish(self, input: Tensor, use: _fusion.Use) -> Tensor:
        return self.forward(input, activation=use.activation)


_fusion.STARTS[GroupNorm.forward] = GroupNorm._start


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


class _BatchNorm(_RunningStatistics, batchnorm._BatchNorm):
    activation: Activation = None

    def __new__(cls, *args: Any, activation: Activation = None, **kwargs: Any) -> Any:
        return super().__new__(cls) if activation is None else Activated(cls(*args, **kwargs), activation)

    def __init__(self, *args: Any, activation: Activation = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def forward(self, input: Tensor) -> Tensor:
        return self._finish(input, _fusion.Use())

    def _start(self, input: Tensor) -> Any:
        return self.forward(input) if self.activation else _fusion.Deferred(self._finish, input)

    def _finish(self, input: Tensor, use: _fusion.Use) -> Tensor:
        self._check_input_dim(input)
        tracks = self.training and self.track_running_stats
        momentum, counter = self.momentum or 0.0, self.num_batches_tracked if tracks else None
        if self.momentum is None and counter is not None:
            momentum = 1 / (float(counter) + 1)

        def normalise(mean: Tensor | None, variance: Tensor | None) -> Tensor:
            measures = self.training or (mean is None and variance is None)
            activation = self.activation or use.activation
            return functional._batch_norm(
                input, mean, variance, self.weight, self.bias, measures, momentum, self.eps, activation, counter
            )

        if tracks:
            return self._tracking(input, normalise)
        return normalise(None, None) if self.training else normalise(self.running_mean, self.running_var)


_fusion.STARTS[_BatchNorm.forward] = _BatchNorm._start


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
    """Pickles of swapped models from version 0.1 name this class."""

    def forward(self, weight_g: Tensor, weight_v: Tensor) -> Tensor:
        return functional.weight_norm(weight_v, weight_g, self.dim)


class Sequential(nn.Sequential):
    """`nn.Sequential`, which runs a GroupNorm or BatchNorm and its activation as one kernel if neither has a hook."""

    forward = _fusion.sequential

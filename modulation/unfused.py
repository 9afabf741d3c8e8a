"""What each step of a plan means, in plain, differentiable PyTorch."""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

from modulation.plan import BatchNorm, Conv, Norm, Step, run_weightless


def convolve(conv: Conv, x: Tensor, g: Tensor) -> Tensor:
    return functional.conv2d(x, g, None, conv.stride, conv.padding, conv.dilation, conv.groups)


def run_step(
    step: Step,
    inputs: list[Tensor],
    apply_filter: Callable[[Conv, Tensor], Tensor],
    normalise: Callable[[BatchNorm, Tensor], Tensor],
) -> Tensor:
    """Run one step on [B, C, H, W] tensors. The caller applies each g and each BatchNorm."""
    if not isinstance(step, Conv | Norm):
        return run_weightless(step, inputs)
    y, *residual = inputs
    if isinstance(step, Conv):
        y = apply_filter(step, y)
    if step.norm:
        y = normalise(step.norm, y)
    if residual:
        y = y + residual[0]
    return y.relu() if step.relu else y

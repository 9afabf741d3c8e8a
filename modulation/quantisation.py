"""The int8 scheme, shared by training and the CPU engine."""

from torch import Tensor

from modulation.plan import INPUT, Conv, MaxPool, Norm, Plan

# Without VNNI, x86 adds the u8 × s8 products of input channels 2n and 2n + 1 in 16 bits, which saturates
# above 255 · 128. Weights that stay below it give the same sums on every processor, so evidence gathered on
# one holds on another. Each of these limits leaves room for the rounding that goes with it.
WEIGHT_LEVELS = 63
PAIR_LEVELS = 127  # for the two together, so a large weight may use what its neighbour leaves
STEM_LEVELS = 62  # an error that is passed on can move a weight by two levels
ACTIVATION_LEVELS = 255


def zero_points(plan: Plan) -> dict[str, int]:
    """The activations that int8 keeps as uint8, each with the level that means zero.

    A bundle's manifest gives a scale for each. The rest stay float. The result is empty, and the backbone
    has no int8, if a convolution would be left with a float input or residual.
    """
    residuals = {conv.inputs[1] for conv in plan.convs if len(conv.inputs) == 2 and conv.relu}
    points: dict[str, int] = {}
    unsigned = {INPUT}
    for step in plan.steps:
        if isinstance(step, Conv) and step.inputs[0] not in unsigned:
            return {}
        if isinstance(step, Conv) and step.relu and not unsigned.union(points).issuperset(step.inputs):
            return {}
        if isinstance(step, Conv | Norm) and step.relu:
            points[step.name] = 0
            unsigned.add(step.name)
        elif isinstance(step, Conv) and step.name in residuals:
            points[step.name] = 128
        elif isinstance(step, MaxPool) and step.inputs[0] in unsigned:
            unsigned.add(step.name)
    return points


def shares_levels(conv: Conv) -> bool:
    """Whether `fine` rounding holds this filter's pairs of input channels to PAIR_LEVELS."""
    return conv.shape[1] % 2 == 0 and not conv.is_stem


def weight_scales(conv: Conv, g: Tensor) -> Tensor:
    """The step between weight levels for each output channel, [M], under `fine` rounding and past the stem.

    BatchNorm only scales channels, so it leaves the levels alone.
    """
    peaks = g.abs().amax((2, 3)).clamp_min(1e-30)
    if shares_levels(conv):
        return (peaks[:, ::2] + peaks[:, 1::2]).amax(1) / PAIR_LEVELS
    return peaks.amax(1) / WEIGHT_LEVELS

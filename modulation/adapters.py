"""Adapters: how a domain's few parameters turn a frozen filter f, [M, N, K, K], into its own filter g.

Equation numbers are those of the Modulation Adapters paper. In a grouped convolution N counts one group.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from modulation.manifest import Method
from modulation.plan import Conv

Parameters = Mapping[str, Tensor]
"""One layer's share of an adapter, by name."""
Shapes = dict[str, tuple[int, ...]]

MASK = "mask"
"""A parameter of this name is a score that counts as 1 where it is positive. A bundle keeps only that bit."""
MASK_START = 0.005  # Piggyback's scores start at 0.01, against a threshold of 0.005


@dataclass(frozen=True)
class Adapter:
    """Leaves filters as they are."""

    trains_norms: bool = True

    def shapes(self, conv: Conv) -> Shapes:
        return {}

    def initial(self, conv: Conv, generator: torch.Generator) -> dict[str, Tensor]:
        """Parameters under which g equals f."""
        shapes = self.shapes(conv)
        return {key: torch.full(shapes[key], MASK_START if key == MASK else 0.0) for key in shapes}

    def multiplies(self, conv: Conv) -> bool:
        """Whether g is f times one number for each pair of channels, which allows the fast switch."""
        return not self.shapes(conv)

    def multiplier(self, conv: Conv, parameters: Parameters) -> Tensor:
        """Those numbers, [M, N]."""
        return torch.ones(conv.shape[:2])

    def apply(self, conv: Conv, f: Tensor, parameters: Parameters) -> Tensor:
        return f


@dataclass(frozen=True)
class Matrix(Adapter):
    """Holds a matrix α for each layer, as the factors β × γ where those are smaller."""

    rank: int | None = None
    start: ClassVar[float] = 0

    def size(self, conv: Conv) -> tuple[int, int]:
        return conv.shape[:2]

    def shapes(self, conv: Conv) -> Shapes:
        m, n = self.size(conv)
        if self.rank is None or self.rank * (m + n) >= m * n:
            return {"alpha": (m, n)}
        return {"beta": (m, self.rank), "gamma": (self.rank, n)}

    def initial(self, conv: Conv, generator: torch.Generator) -> dict[str, Tensor]:
        parameters = super().initial(conv, generator)
        if "alpha" in parameters:
            parameters["alpha"].fill_(self.start)
        elif "beta" in parameters:
            # β is zero, so γ adds nothing yet; but it gives β gradients.
            beta, gamma = parameters["beta"], parameters["gamma"]
            gamma.normal_(generator=generator).mul_(math.sqrt(2 / len(gamma)))
            if self.start:
                beta[:, 0], gamma[0] = self.start, 1
        return parameters

    def alpha(self, parameters: Parameters) -> Tensor:
        return parameters["alpha"] if "alpha" in parameters else parameters["beta"] @ parameters["gamma"]


class Modulation(Matrix):
    """Equations 2 to 4: α[m, n] scales every tap of its pair of channels."""

    start = 1

    def multiplies(self, conv: Conv) -> bool:
        return True

    def multiplier(self, conv: Conv, parameters: Parameters) -> Tensor:
        return self.alpha(parameters)

    def apply(self, conv: Conv, f: Tensor, parameters: Parameters) -> Tensor:
        return f * self.alpha(parameters)[:, :, None, None]


class Additive(Matrix):
    """α[m, n] is added to every tap."""

    def apply(self, conv: Conv, f: Tensor, parameters: Parameters) -> Tensor:
        return f + self.alpha(parameters)[:, :, None, None]


class Parallel(Matrix):
    """Equation 9: α[m, n] is added to the centre tap. An even kernel has none, and is left alone."""

    def shapes(self, conv: Conv) -> Shapes:
        return super().shapes(conv) if conv.shape[2] % 2 and conv.shape[3] % 2 else {}

    def apply(self, conv: Conv, f: Tensor, parameters: Parameters) -> Tensor:
        return f + _on_centre(self.alpha(parameters), conv, elsewhere=0) if parameters else f


class Centre(Parallel):
    """α[m, n] scales the centre tap alone."""

    start = 1

    def apply(self, conv: Conv, f: Tensor, parameters: Parameters) -> Tensor:
        return f * _on_centre(self.alpha(parameters), conv, elsewhere=1) if parameters else f


class Series(Matrix):
    """Equation 8: f plus a mix, α × f, of the output channels that read the same inputs."""

    def size(self, conv: Conv) -> tuple[int, int]:
        return conv.width, conv.width // conv.groups

    def apply(self, conv: Conv, f: Tensor, parameters: Parameters) -> Tensor:
        alpha, rows = (x.unflatten(0, (conv.groups, -1)) for x in (self.alpha(parameters), f.flatten(1)))
        return f + torch.matmul(alpha, rows).view(conv.shape)


class Finetune(Adapter):
    """Free weights, kept as their distance from f, which fp16 rounds far less than it would g."""

    def shapes(self, conv: Conv) -> Shapes:
        return {"delta": conv.shape}

    def apply(self, conv: Conv, f: Tensor, parameters: Parameters) -> Tensor:
        return f + parameters["delta"]


class Piggyback(Adapter):
    """Equation 5: each weight is kept or dropped."""

    def shapes(self, conv: Conv) -> Shapes:
        return {MASK: conv.shape}

    def apply(self, conv: Conv, f: Tensor, parameters: Parameters) -> Tensor:
        return f * _bits(parameters)


class TransformedMask(Adapter):
    """WTPB: f + k₁ + k₂ · M + k₃ · (f ⊙ M), for a binary mask M and three numbers."""

    def shapes(self, conv: Conv) -> Shapes:
        return {MASK: conv.shape, "k": (3,)}

    def apply(self, conv: Conv, f: Tensor, parameters: Parameters) -> Tensor:
        k1, k2, k3 = parameters["k"].unbind()
        return f + k1 + (k2 + k3 * f) * _bits(parameters)


class ChannelMask(Adapter):
    """Equation 6, BA²: each output channel is kept or dropped."""

    def shapes(self, conv: Conv) -> Shapes:
        return {MASK: (conv.width,)}

    def multiplies(self, conv: Conv) -> bool:
        return True

    def multiplier(self, conv: Conv, parameters: Parameters) -> Tensor:
        return _bits(parameters)[:, None].repeat(1, conv.shape[1])

    def apply(self, conv: Conv, f: Tensor, parameters: Parameters) -> Tensor:
        return f * _bits(parameters)[:, None, None, None]


@dataclass(frozen=True, kw_only=True)
class Residual(Adapter):
    """What Residual Parameter Transfer leaves: a low-rank change to f as a matrix, in the layers it names."""

    ranks: tuple[tuple[str, int], ...]

    def shapes(self, conv: Conv) -> Shapes:
        rank = dict(self.ranks).get(conv.name)
        return {"left": (conv.width, rank), "right": (rank, math.prod(conv.shape[1:]))} if rank else {}

    def apply(self, conv: Conv, f: Tensor, parameters: Parameters) -> Tensor:
        return f + (parameters["left"] @ parameters["right"]).view(conv.shape) if parameters else f


@dataclass(frozen=True, kw_only=True)
class Hybrid(Adapter):
    """A modulation, and then another adapter, whose parameters' names have `prefix` in front."""

    first: Modulation
    second: Adapter
    prefix: str = ""

    def shapes(self, conv: Conv) -> Shapes:
        return self.first.shapes(conv) | {self.prefix + k: v for k, v in self.second.shapes(conv).items()}

    def initial(self, conv: Conv, generator: torch.Generator) -> dict[str, Tensor]:
        first, second = self.first.initial(conv, generator), self.second.initial(conv, generator)
        return first | {self.prefix + key: value for key, value in second.items()}

    def multiplies(self, conv: Conv) -> bool:
        return not self.second.shapes(conv)

    def multiplier(self, conv: Conv, parameters: Parameters) -> Tensor:
        return self.first.multiplier(conv, parameters)

    def apply(self, conv: Conv, f: Tensor, parameters: Parameters) -> Tensor:
        own = {key: parameters[self.prefix + key] for key in self.second.shapes(conv)}
        return self.second.apply(conv, self.first.apply(conv, f, parameters), own)


@dataclass(frozen=True, kw_only=True)
class ByKernel(Adapter):
    """One adapter for 1×1 filters, where a full α would be as large as f, and another for the rest."""

    pointwise: Adapter
    spatial: Adapter

    def _of(self, conv: Conv) -> Adapter:
        return self.pointwise if conv.shape[2:] == (1, 1) else self.spatial

    def shapes(self, conv: Conv) -> Shapes:
        return self._of(conv).shapes(conv)

    def initial(self, conv: Conv, generator: torch.Generator) -> dict[str, Tensor]:
        return self._of(conv).initial(conv, generator)

    def multiplies(self, conv: Conv) -> bool:
        return self._of(conv).multiplies(conv)

    def multiplier(self, conv: Conv, parameters: Parameters) -> Tensor:
        return self._of(conv).multiplier(conv, parameters)

    def apply(self, conv: Conv, f: Tensor, parameters: Parameters) -> Tensor:
        return self._of(conv).apply(conv, f, parameters)


def make_adapter(
    method: Method, rank: int | None, residual_ranks: Mapping[str, int] | None = None
) -> Adapter:
    """`rank` counts for the methods in RANKED, and `residual_ranks` for `rpt`."""
    half = rank and max(1, rank // 2)
    match method:
        case "head" | "bn":
            return Adapter(trains_norms=method == "bn")
        case "mad+parallel":
            return Hybrid(first=Modulation(rank=half), second=Parallel(rank=half), prefix="parallel.")
        case "mad+wtpb":
            return ByKernel(pointwise=TransformedMask(), spatial=Modulation(rank=rank))
        case "rpt":
            residual = Residual(ranks=tuple((residual_ranks or {}).items()))
            return Hybrid(first=Modulation(rank=rank), second=residual)
    return _MATRICES[method](rank=rank) if method in _MATRICES else _UNRANKED[method]()


_MATRICES: dict[Method, type[Matrix]] = {
    "mad": Modulation,
    "parallel": Parallel,
    "series": Series,
    "centre": Centre,
    "additive": Additive,
}
_UNRANKED: dict[Method, type[Adapter]] = {
    "finetune": Finetune,
    "piggyback": Piggyback,
    "wtpb": TransformedMask,
    "ba2": ChannelMask,
}
RANKED: frozenset[Method] = frozenset((*_MATRICES, "mad+parallel", "mad+wtpb", "rpt"))


def _on_centre(alpha: Tensor, conv: Conv, elsewhere: float) -> Tensor:
    rows, columns = conv.shape[2] // 2, conv.shape[3] // 2
    return functional.pad(alpha[:, :, None, None], (columns, columns, rows, rows), value=elsewhere)


def _bits(parameters: Parameters) -> Tensor:
    """The mask as zeros and ones. Gradients pass straight through to its scores."""
    scores = parameters[MASK]
    bits = scores.detach().sign().clamp_min_(0)
    return bits + (scores - scores.detach()) if scores.requires_grad else bits

"""A checkpoint's tensors under the backbone's own names, whatever they were saved under."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
import torchvision
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from modulation.architectures import create_network
from modulation.backbone import Backbone
from modulation.bundle import MANIFEST_KEY
from training.checkpoints.errors import CheckpointError

Shapes = Mapping[str, tuple[int, ...]]

TORCHVISION = {
    "mobilenetv2_100": "mobilenet_v2",
    **{f"efficientnet_b{size}": f"efficientnet_b{size}" for size in range(5)},
    **{f"convnext_{size}": f"convnext_{size}" for size in ("tiny", "small", "base")},
}
"""By timm's name, the networks that torchvision builds from the same layers in order, but names otherwise.

Its ResNets and DenseNets have timm's names already.
"""

COMMON = (
    *(f"resnet{depth}" for depth in (18, 34, 50, 101, 152)),
    *(f"densenet{depth}" for depth in (121, 161, 169, 201)),
    *("resnext50_32x4d", "wide_resnet50_2", "mobilenetv3_large_100", "vit_base_patch16_224", *TORCHVISION),
)
"""Tried in turn to name a checkpoint that does not fit."""

# A Sequential of layers has a prefix for each, and a crafted file could have one for each tensor.
MAX_PREFIXES = 16


class Weights(NamedTuple):
    state: dict[str, Tensor]  # fp32, as the backbone's network has it
    weight: Tensor  # the head's, [outputs, width]
    bias: Tensor


def read_shapes(path: Path) -> Shapes:
    """Those of the floating-point tensors, from the header alone."""
    with path.open("rb") as file:
        start = file.read(9)
    if start[8:] != b"{" and start.startswith((b"PK", b"\x80")):
        raise CheckpointError(
            f"{path} is a pickle or an archive, which could run code if opened; where you trust it, save it "
            "again with safetensors.torch.save_model(model, 'model.safetensors')"
        )
    try:
        with safe_open(path, "pt") as checkpoint:
            if MANIFEST_KEY in (checkpoint.metadata() or {}):
                raise CheckpointError(f"{path} is a bundle already; serve it with `modserve push`")
            names = checkpoint.keys()
            # Casting a whole state dict to fp16 takes BatchNorm's counters along.
            slices = {n: checkpoint.get_slice(n) for n in names if not n.endswith("num_batches_tracked")}
            return {name: tuple(s.get_shape()) for name, s in slices.items() if "F" in s.get_dtype()}
    except SafetensorError as error:
        raise CheckpointError(f"{path} is no whole safetensors file ({error}); copy it again") from error


def read_weights(path: Path, shapes: Shapes, backbone: Backbone, prefix: str = "") -> Weights:
    """The tensors whose names start with `prefix` must be the backbone's and one linear head, and no more."""
    shapes = {name: shape for name, shape in shapes.items() if name.startswith(prefix)}
    if not shapes:
        raise CheckpointError(f"{path} has no weights{f' whose names start with {prefix!r}' * bool(prefix)}")
    own, architecture = _shapes_of(backbone.network), architecture_of(backbone)
    fits = list(_fits(shapes, own, architecture))
    if len(fits) > 1:
        prefixes = " or ".join(repr(found) for found, _ in fits)
        raise CheckpointError(f"{path} holds several networks; choose one with --prefix {prefixes}")
    head = _head(shapes, fits[0][1], backbone.width) if fits else None
    if not head:
        raise CheckpointError(f"{path} {_misfit(shapes, own, backbone)}")

    with safe_open(path, "pt") as checkpoint:

        def load(name: str) -> Tensor:
            if not (tensor := checkpoint.get_tensor(name).float()).isfinite().all():
                raise CheckpointError(f"{path} has non-finite weights in {name}; take an earlier checkpoint")
            return tensor  # type: ignore[no-any-return]

        weight, *bias = map(load, head)
        state = {ours: load(theirs).view(own[ours]) for ours, theirs in fits[0][1].items()}
    return Weights(state, weight.flatten(1), bias[0] if bias else torch.zeros(len(weight)))


def architecture_of(backbone: Backbone) -> str:
    """Its name without that of its weights."""
    return str(backbone.config.get("architecture") or backbone.id.name.partition(".")[0])


def wrong_architecture(found: str, backbone: Backbone) -> str:
    return (
        f"is a {found}, but the backbone is a {architecture_of(backbone)}; "
        f"import it with --backbone {found}, for a server that runs that backbone"
    )


def _shapes_of(network: nn.Module) -> Shapes:
    return {name: tuple(x.shape) for name, x in network.state_dict().items() if x.is_floating_point()}


def _spellings(own: Shapes, architecture: str) -> Iterator[dict[str, tuple[str, tuple[int, ...]]]]:
    """For each library, the name and shape there of each of our tensors."""
    yield {name: (name, shape) for name, shape in own.items()}
    if architecture in TORCHVISION:
        with torch.device("meta"):
            *theirs, _, _ = _shapes_of(torchvision.models.get_model(TORCHVISION[architecture])).items()
        yield dict(zip(own, theirs, strict=True))


def _fits(shapes: Shapes, own: Shapes, architecture: str) -> Iterator[tuple[str, dict[str, str]]]:
    """Each prefix under which the checkpoint has all of `own`, and its names for them."""
    for spelling in _spellings(own, architecture):
        for prefix in _prefixes(shapes, next(iter(spelling.values()))[0]):
            if all(shapes.get(prefix + name) == shape for name, shape in spelling.values()):
                yield prefix, {ours: prefix + name for ours, (name, _) in spelling.items()}


def _prefixes(shapes: Shapes, first: str) -> list[str]:
    found = (name.removesuffix(first) for name in shapes if f".{name}".endswith(f".{first}"))
    return sorted(found, key=len)[:MAX_PREFIXES]


def _head(shapes: Shapes, names: Mapping[str, str], width: int | None = None) -> list[str] | None:
    """The weight's name and any bias's, if what `names` leaves is a linear layer or a 1×1 convolution."""
    left = sorted(shapes.keys() - names.values(), key=lambda name: -len(shapes[name]))
    match [shapes[name] for name in left]:
        case [(outputs, inputs) | (outputs, inputs, 1, 1), *bias] if width in (None, inputs):
            return left if bias in ([], [(outputs,)]) else None
    return None


def _misfit(shapes: Shapes, own: Shapes, backbone: Backbone) -> str:
    """What the checkpoint is, or else where it departs from the backbone."""
    architecture = architecture_of(backbone)
    for other in (name for name in COMMON if name != architecture):
        with torch.device("meta"):
            theirs = _shapes_of(create_network(other))
        if any(_head(shapes, names) for _, names in _fits(shapes, theirs, other)):
            return wrong_architecture(other, backbone)
    for prefix, names in _fits(shapes, own, architecture):
        if not (left := sorted(shapes.keys() - names.values())):
            return f"is a {architecture} with no head; save the model together with its classifier"
        listed = ", ".join(f"{name} {list(shapes[name])}" for name in left[:4]) + ", ..." * (len(left) > 4)
        cure = f"if only those under {prefix!r} are the model, say so with --prefix"
        return (
            f"has more than a {architecture} and a linear layer on its {backbone.width} features: {listed}; "
            + (
                cure
                if any(not name.startswith(prefix) for name in left)
                else "train a bundle on the same images with `modserve train`"
            )
        )
    prefix = next(iter(_prefixes(shapes, next(iter(own)))), "")
    name = next(name for name, shape in own.items() if shapes.get(prefix + name) != shape)
    found = shapes.get(prefix + name)
    return (
        f"is no {architecture}: "
        + (f"{prefix}{name} is {list(found)}, not {list(own[name])}" if found else f"it lacks {prefix}{name}")
        + f", and has {sum(map(math.prod, shapes.values())):,} weights; give its architecture with --backbone"
    )

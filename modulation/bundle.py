"""The bundle: one safetensors file with a domain's manifest, adapter, BatchNorm and head."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.torch
import torch
from pydantic import ValidationError
from torch import Tensor

from modulation.adapters import MASK, MASK_START, Adapter, make_adapter
from modulation.backbone import Backbone
from modulation.errors import BadBundleError, TooLargeError
from modulation.manifest import MAX_BUNDLE_BYTES, MAX_HEADER_BYTES, Manifest
from modulation.plan import NORM_FIELDS
from modulation.quantisation import zero_points

MANIFEST_KEY = "modserve"
MAX_METADATA_KEYS = 16
Shapes = dict[str, list[int]]
_ELEMENTS = {"F16": np.float16, "F32": np.float32, "U8": np.uint8}


class _Layout(NamedTuple):
    """The names and shapes of a bundle's tensors."""

    parameters: Shapes
    masks: Shapes  # as they are used; the file packs their bits
    norms: Shapes
    head: Shapes


@dataclass(frozen=True, eq=False)
class Bundle:
    """A bundle that has been checked against a backbone. Its tensors lie end to end, in the plan's order."""

    manifest: Manifest
    digest: str  # the file's SHA-256
    nbytes: int  # what it takes in memory
    parameters: Tensor  # fp16 [n]: the adapter's
    norms: Tensor  # fp32 [4, channels], as Backbone.norms
    head: Tensor  # fp16 [classes · (width + 1)]: weight, then bias
    masks: Tensor  # uint8 [n]: the bits of the adapter's masks, each mask starting on a byte

    @property
    def adapter(self) -> Adapter:
        return adapter_of(self.manifest)

    def layer_parameters(self, backbone: Backbone) -> dict[str, dict[str, Tensor]]:
        """The adapter's parameters in fp32, by convolution. They are new tensors."""
        adapter = self.adapter
        shapes = {conv.name: adapter.shapes(conv) for conv in backbone.plan.convs}
        every = [(key, math.prod(shape)) for layer in shapes.values() for key, shape in layer.items()]
        values = iter(_split(self.parameters.float(), [size for key, size in every if key != MASK]))
        masks = iter(_split(self.masks, [_bytes_for(size) for key, size in every if key == MASK]))
        return {
            name: {
                key: _scores(next(masks), shape) if key == MASK else next(values).view(shape)
                for key, shape in layer.items()
            }
            for name, layer in shapes.items()
        }

    def state(self, backbone: Backbone) -> dict[str, Tensor]:
        """The domain's whole network but for the head, as `backbone.network.state_dict()` would give it."""
        state, adapter, layers = backbone.network.state_dict(), self.adapter, self.layer_parameters(backbone)
        changed = {
            f"{conv.name}.weight": adapter.apply(conv, backbone.filters[conv.name], layers[conv.name])
            for conv in backbone.plan.convs
        }
        for norm in backbone.plan.norms:
            changed |= {key: self.norms[NORM_FIELDS.index(f), norm.span] for f, key in norm.keys.items()}
        return state | {key: value.reshape(state[key].shape) for key, value in changed.items()}

    def head_parameters(self) -> tuple[Tensor, Tensor]:
        """The head's weight, [classes, width], and bias, [classes], in fp32."""
        classes, head = len(self.manifest.labels), self.head.float()
        return head[:-classes].view(classes, -1), head[-classes:]

    def folded_norms(self, backbone: Backbone) -> tuple[Tensor, Tensor]:
        """Every BatchNorm as x · scale + shift; both are [channels]."""
        weight, bias, mean, variance = self.norms
        scale = weight / (variance + backbone.eps).sqrt()
        return scale, bias - mean * scale

    def tensors(self, backbone: Backbone) -> dict[str, Tensor]:
        """The tensors under their names in the file, as `write_bundle` takes them."""
        layout = _layout(self.manifest, backbone)
        named: dict[str, Tensor] = {}
        floats = self.parameters, self.norms[backbone.has_norm], self.head
        for shapes, flat in zip((layout.parameters, layout.norms, layout.head), floats, strict=True):
            pieces = _split(flat, [math.prod(shape) for shape in shapes.values()])
            named |= {name: piece.view(shapes[name]) for name, piece in zip(shapes, pieces, strict=True)}
        bits = _split(self.masks, [size for (size,) in _packed(layout.masks).values()])
        return named | {
            name: _scores(piece, shape)
            for (name, shape), piece in zip(layout.masks.items(), bits, strict=True)
        }


def adapter_of(manifest: Manifest) -> Adapter:
    return make_adapter(manifest.method, manifest.rank, manifest.residual_ranks)


def write_bundle(manifest: Manifest, tensors: Mapping[str, Tensor]) -> bytes:
    """Serialise tensors named `adapter.<conv>.<parameter>`, `norm.<layer>.<field>` and `head.<field>`."""

    def stored(name: str, tensor: Tensor) -> Tensor:
        if _is_mask(name):
            return torch.from_numpy(np.packbits((tensor > 0).cpu().numpy()))
        dtype = torch.float32 if name.startswith("norm.") else torch.float16  # variances underflow fp16
        return tensor.detach().to("cpu", dtype, copy=True).contiguous()

    metadata = {MANIFEST_KEY: manifest.model_copy(update={"format_version": 2}).model_dump_json()}
    return safetensors.torch.save({name: stored(name, tensor) for name, tensor in tensors.items()}, metadata)


def read_manifest(data: bytes) -> Manifest:
    """Read the manifest alone, which needs no backbone. Raises BadBundleError or TooLargeError."""
    if len(data) > MAX_BUNDLE_BYTES:
        raise TooLargeError(f"the bundle has {len(data):,} bytes, and the limit is {MAX_BUNDLE_BYTES:,}")
    length = int.from_bytes(data[:8], "little")
    if data[8:9] != b"{":
        raise BadBundleError("this is not a safetensors file; make a bundle with `modserve train`")
    if 8 + length > len(data):
        raise BadBundleError("the bundle is truncated inside its header; copy or send it again")
    if length > MAX_HEADER_BYTES:
        raise TooLargeError(
            f"the bundle's header has {length:,} bytes, and the limit is {MAX_HEADER_BYTES:,}"
        )
    try:
        metadata = json.loads(data[8 : 8 + length])["__metadata__"]
        if len(metadata) > MAX_METADATA_KEYS:
            raise TooLargeError(
                f"the bundle has over {MAX_METADATA_KEYS} keys of metadata; keep only its manifest"
            )
        return Manifest.model_validate_json(metadata[MANIFEST_KEY])
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, ("manifest", *first["loc"])))
        raise BadBundleError(f"the bundle's {field[:200]} is invalid: {first['msg']}") from error
    except (KeyError, TypeError) as error:
        raise BadBundleError(
            "this safetensors file has no manifest; make a bundle with `modserve train`"
        ) from error
    except (ValueError, RecursionError) as error:
        raise BadBundleError("the bundle's header is damaged; copy or send it again") from error


def read_bundle(data: bytes, backbone: Backbone) -> Bundle:
    """Parse a bundle and check all of it. Raises BadBundleError or TooLargeError, whatever the bytes."""
    manifest = read_manifest(data)
    if manifest.backbone.digest != backbone.id.digest:
        theirs, ours = (f"{id.name} ({id.digest[:12]})" for id in (manifest.backbone, backbone.id))
        raise BadBundleError(
            f"the bundle is for the backbone {theirs}, not {ours}; train it again on that one"
        )
    if manifest.int8 and (
        not manifest.int8.scales or manifest.int8.scales.keys() != zero_points(backbone.plan).keys()
    ):
        raise BadBundleError("the bundle's int8 scales do not name this backbone's activations")
    try:
        found = dict(safetensors.deserialize(data))
    except safetensors.SafetensorError as error:
        raise BadBundleError(
            f"the bundle is truncated or damaged ({error}); copy or send it again"
        ) from error

    if unknown := manifest.residual_ranks.keys() - backbone.filters.keys():
        raise BadBundleError(f"the bundle has a residual for {min(unknown)!r}, which this backbone lacks")
    layout, norms = _layout(manifest, backbone), backbone.norms
    parameters = _take(found, layout.parameters, "F16")
    masks = _take(found, _packed(layout.masks), "U8")
    if layout.norms and not backbone.absent_norms:
        norms = _take(found, layout.norms, "F32").view(norms.shape)
    elif layout.norms:
        norms = torch.from_numpy(norms.numpy().copy())
        norms.numpy()[backbone.has_norm.numpy()] = _take(found, layout.norms, "F32").numpy()
    head = _take(found, layout.head, "F16")
    if found:
        raise BadBundleError(f"the bundle has a tensor that its method does not use: {min(found)[:200]!r}")
    if norms.numpy()[3].min() < 0:
        raise BadBundleError("the bundle has a negative BatchNorm variance")
    # Each label, scale and note becomes a Python object, many times the size of its JSON.
    objects = 8 * len(manifest.model_dump_json()) + 64 * len(manifest.labels)
    nbytes = len(data) + objects + 4 * backbone.absent_norms
    return Bundle(manifest, hashlib.sha256(data).hexdigest(), nbytes, parameters, norms, head, masks)


def _layout(manifest: Manifest, backbone: Backbone) -> _Layout:
    adapter, plan, classes = adapter_of(manifest), backbone.plan, len(manifest.labels)
    shapes = {
        f"adapter.{c.name}.{key}": [*shape] for c in plan.convs for key, shape in adapter.shapes(c).items()
    }
    norms = plan.norms if adapter.trains_norms else ()
    return _Layout(
        {name: shape for name, shape in shapes.items() if not _is_mask(name)},
        {name: shape for name, shape in shapes.items() if _is_mask(name)},
        {f"norm.{n.keys[field]}": [n.width] for field in NORM_FIELDS for n in norms if field in n.keys},
        {"head.weight": [classes, backbone.width], "head.bias": [classes]},
    )


def _is_mask(name: str) -> bool:
    return name.startswith("adapter.") and name.endswith(f".{MASK}")


def _bytes_for(bits: int) -> int:
    return -(-bits // 8)


def _packed(masks: Shapes) -> Shapes:
    return {name: [_bytes_for(math.prod(shape))] for name, shape in masks.items()}


def _scores(packed: Tensor, shape: Sequence[int]) -> Tensor:
    """Scores with a mask's bits for their signs, near enough to zero for training to go on."""
    every_byte = torch.arange(256, device=packed.device)[:, None]
    bits = every_byte >> torch.arange(7, -1, -1, device=packed.device) & 1
    scores = (bits - 0.5).mul_(2 * MASK_START).index_select(0, packed.int())
    return scores.flatten()[: math.prod(shape)].view(*shape)


def _split(flat: Tensor, sizes: list[int]) -> Sequence[Tensor]:
    return flat.split(sizes) if sizes else ()


def _take(found: dict[str, Any], shapes: Shapes, dtype: str) -> Tensor:
    """Remove the expected tensors from `found`, check them, and join them into one vector."""
    pieces = {}
    for name, shape in shapes.items():
        if (tensor := found.pop(name, None)) is None:
            raise BadBundleError(f"the bundle lacks the tensor {name}")
        if tensor["shape"] != shape or tensor["dtype"] != dtype:
            actual = f"{tensor['dtype']} {tensor['shape'][:8]}"
            raise BadBundleError(f"{name} has the wrong shape or type: {actual}, not {dtype} {shape}")
        pieces[name] = tensor["data"]
    element = _ELEMENTS[dtype]
    flat = torch.from_numpy(np.frombuffer(bytearray().join(pieces.values()), element))
    if flat.is_floating_point() and not _finite(flat.numpy()):
        name = next(name for name, piece in pieces.items() if not _finite(np.frombuffer(piece, element)))
        raise BadBundleError(f"{name} has non-finite weights; train again with a lower learning rate")
    return flat


def _finite(values: np.ndarray[Any, Any]) -> bool:
    # All exponent bits set means infinity or NaN. numpy's own test is not vectorised for fp16.
    exponent = np.array(np.inf, values.dtype).view(f"u{values.itemsize}")
    return bool((values.view(exponent.dtype) & exponent).max(initial=0) < exponent)

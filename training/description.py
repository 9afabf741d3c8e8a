"""A bundle in words. Needs no backbone's weights."""

import hashlib
import math
from collections import Counter
from typing import Any

import safetensors
import torch

from modulation.adapters import RANKED
from modulation.architectures import create_network
from modulation.bundle import read_manifest
from modulation.errors import BackboneError, BadBundleError
from modulation.manifest import Manifest, Note, Preprocessing
from modulation.text import printable

LABELS_SHOWN = 12
BITS_IN_A_PARAMETER = 32


def summarise(data: bytes) -> dict[str, Any]:
    """The manifest, and what follows from the file, as JSON values.

    The budget is the paper's: all that is trained but the head, over the backbone's parameters.
    """
    manifest = read_manifest(data)
    try:
        tensors = safetensors.deserialize(data)
    except safetensors.SafetensorError as error:
        raise BadBundleError(f"the bundle is truncated or damaged ({error}); copy it again") from error
    counts: Counter[str] = Counter()
    for name, tensor in tensors:
        size = math.prod(tensor["shape"])
        if tensor["dtype"] == "U8":
            counts["mask_bits"] += 8 * size
        else:
            counts[name.partition(".")[0]] += size
            counts["statistics"] += size * name.endswith((".running_mean", ".running_var"))
    masks = math.ceil(counts["mask_bits"] / BITS_IN_A_PARAMETER)
    trained = counts["adapter"] + masks + counts["norm"] - counts["statistics"]
    backbone = _backbone_parameters(manifest.backbone.name)
    return {
        "digest": hashlib.sha256(data).hexdigest(),
        "bytes": len(data),
        "parameters": {part: counts[part] for part in ("adapter", "norm", "head", "mask_bits")},
        "budget": {"parameters": trained, "backbone": backbone, "share": backbone and trained / backbone},
        "int8_earned": bool(manifest.int8 and manifest.int8.earned),
    } | manifest.model_dump(mode="json")


def facts(data: bytes) -> dict[str, str]:
    """What people want to know, by name."""
    manifest, summary = read_manifest(data), summarise(data)
    labels, record = manifest.labels, dict(manifest.training)
    accuracy = _accuracy(record.pop("val_accuracy", None), record.pop("val_f1", None))
    adaptation = {"verdict": str(record.pop("verdict"))} if "verdict" in record else {}
    more = ", ..." if len(labels) > LABELS_SHOWN else ""
    parts = {part.replace("_", " "): count for part, count in summary["parameters"].items() if count}
    return {
        "digest": summary["digest"],
        "size": f"{len(data):,} bytes",
        "backbone": f"{manifest.backbone.name} ({manifest.backbone.digest[:12]})",
        "method": _method(manifest),
        "parameters": ", ".join(f"{part} {count:,}" for part, count in parts.items()),
        "budget": _budget(**summary["budget"]),
        "task": _task(manifest),
        "labels": f"{len(labels)}: {', '.join(labels[:LABELS_SHOWN])}{more}",
        "images": _images(manifest.preprocessing),
        "training": ", ".join(f"{key} {value}" for key, value in record.items()) or "not recorded",
        **adaptation,
        "temperature": f"{manifest.temperature:g}",
        "uncertain": f"below a confidence of {manifest.threshold:.3g}" if manifest.threshold else "never",
        "accuracy": accuracy,
        "int8": _verdict(manifest),
    }


def describe(data: bytes) -> str:
    return "\n".join(f"{name:<12} {printable(text)}" for name, text in facts(data).items())


def _backbone_parameters(name: str) -> int | None:
    """Counted on a network that has shapes and no memory. None if that cannot be built."""
    try:
        with torch.device("meta"):
            network = create_network(name.partition(".")[0])
    except (BackboneError, RuntimeError):
        return None
    return sum(parameter.numel() for parameter in network.parameters())


def _budget(parameters: int, backbone: int | None, share: float | None) -> str:
    trained = f"{parameters:,} trained besides the head"
    return f"{trained}: {share:.2%} of the backbone's {backbone:,}" if backbone else trained


def _method(manifest: Manifest) -> str:
    text = manifest.method + (f", rank {manifest.rank or 'full'}" if manifest.method in RANKED else "")
    if ranks := manifest.residual_ranks.values():
        text += f", residuals of rank {min(ranks)} to {max(ranks)} in {len(ranks)} layers"
    return text


def _task(manifest: Manifest) -> str:
    if not (thresholds := manifest.thresholds):
        return manifest.task
    return f"{manifest.task}, thresholds from {min(thresholds):.3g} to {max(thresholds):.3g}"


def _images(seen: Preprocessing) -> str:
    parts = [f"{seen.width} x {seen.height}", seen.fit, seen.interpolation]
    if seen.crop_fraction < 1 and seen.fit != "pad":
        parts[1] += f" (the central {seen.crop_fraction:.1%})"
    parts += [f"{name} {values}" for name, values in (("mean", seen.mean), ("std", seen.std)) if values]
    return ", ".join(parts)


def _accuracy(accuracy: Note, f1: Note) -> str:
    if isinstance(accuracy, float):
        return f"{accuracy:.1%} on validation images"
    return f"micro F1 {f1:.3f} on validation images" if isinstance(f1, float) else "not measured"


def _verdict(manifest: Manifest) -> str:
    if not (int8 := manifest.int8) or not (evidence := int8.evidence):
        return "not earned: no evidence" if int8 else "not available"
    if evidence.shortfalls:
        return f"not earned: {'; '.join(evidence.shortfalls)}"
    agreement = f"{evidence.agreement:.1%} equal answers, on {evidence.views} views"
    if evidence.int8_accuracy is None or evidence.fp32_accuracy is None:
        return f"earned: {agreement} without labels"
    ours = f"{evidence.int8_accuracy:.2%} {'micro F1' if manifest.thresholds else 'right'}"
    return f"earned: {ours} against fp32's {evidence.fp32_accuracy:.2%}, {agreement}"

"""A bundle's manifest: drafted before training, and completed by running the bundle as it is saved."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor

from modulation.backbone import Backbone
from modulation.bundle import Bundle, read_bundle, write_bundle
from modulation.engines.base import Engine
from modulation.engines.select import open_engine
from modulation.manifest import Evidence, Int8, Manifest, Precision
from training.console import note
from training.dataset import Dataset
from training.errors import DataError
from training.evidence import COMPARED, gather_evidence, run_images
from training.images import Images
from training.validation import calibrate, given_labels, overlap, tally, true_labels


def draft_manifest(backbone: Backbone, dataset: Dataset, **fields: Any) -> Manifest:
    """The manifest as far as it is known beforehand, so that labels which do not fit cost no training."""
    known: dict[str, Any] = {"labels": dataset.labels, "preprocessing": dataset.preprocessing}
    if dataset.task == "multi-label":
        known["thresholds"] = (0.5,) * len(dataset.labels)
    try:
        return Manifest(backbone=backbone.id, task=dataset.task, **known | fields)
    except ValidationError as error:
        first = error.errors()[0]
        field = first["loc"][0] if first["loc"] else "its manifest"
        cause = f"a bundle cannot hold {first['input']!r:.80} as {field}: {first['msg']}"
        raise DataError(cause + "; rename or merge classes" * (field == "labels")) from error


def with_scales(manifest: Manifest, scales: dict[str, float]) -> Manifest:
    """int8 is only for the backbone's own mean and std, which the bundle of --init may not have."""
    usable = scales and not (manifest.preprocessing.mean or manifest.preprocessing.std)
    return manifest.model_copy(update={"int8": Int8(scales=scales, rounding="fine") if usable else None})


def measure(
    manifest: Manifest,
    tensors: Mapping[str, Tensor],
    backbone: Backbone,
    dataset: Dataset,
    engine: Engine | None = None,
) -> Manifest:
    """`manifest` with its temperature, thresholds, int8 evidence and validation accuracy.

    Each validation image runs once in each precision, and serves all four. `engine` is one to reuse.
    """
    engine, bundle = _start(manifest, tensors, backbone, engine)
    val, precisions = dataset.val, _precisions(engine, manifest)
    if not len(val):
        note(
            "there are no validation images, so accuracy is unknown, scores are uncalibrated and int8 is off"
        )
    logits = _logits(engine, bundle, val, precisions)
    manifest = calibrate(manifest, logits[0], val.targets)
    if len(val):
        served = 0
        if precisions == COMPARED:
            evidence = gather_evidence(engine, bundle, manifest, val, logits, dataset.train)
            manifest, served = _with_evidence(manifest, evidence), int(not evidence.shortfalls)
        name = "val_f1" if dataset.task == "multi-label" else "val_accuracy"
        counts = tally(given_labels(logits[served], manifest), true_labels(val.targets, manifest))
        record = {name: overlap(counts), "val_precision": precisions[served]}
        manifest = manifest.model_copy(update={"training": manifest.training | record})
    engine.forget({bundle.digest})
    return manifest


def measure_agreement(
    manifest: Manifest,
    tensors: Mapping[str, Tensor],
    backbone: Backbone,
    images: Images,
    engine: Engine | None = None,
) -> Manifest:
    """`manifest` with int8 evidence from unlabelled images, which can show agreement but not accuracy."""
    engine, bundle = _start(manifest, tensors, backbone, engine)
    if len(images) and _precisions(engine, manifest) == COMPARED:
        logits = _logits(engine, bundle, images, COMPARED)
        manifest = _with_evidence(manifest, gather_evidence(engine, bundle, manifest, images, logits))
    engine.forget({bundle.digest})
    return manifest


def _start(
    manifest: Manifest, tensors: Mapping[str, Tensor], backbone: Backbone, engine: Engine | None
) -> tuple[Engine, Bundle]:
    bundle = read_bundle(write_bundle(manifest, tensors), backbone)
    engine = engine or open_engine(backbone, device="cpu")
    engine.check(bundle)
    return engine, bundle


def _precisions(engine: Engine, manifest: Manifest) -> tuple[Precision, ...]:
    if manifest.int8 and "int8" in engine.precisions:
        return COMPARED
    if manifest.int8:
        note(
            "this machine's engine has no int8, so the bundle has no evidence for it and is served in floats"
        )
    return ("fp32",)


def _logits(engine: Engine, bundle: Bundle, images: Images, precisions: Sequence[Precision]) -> Tensor:
    """[precisions, images, classes]."""
    logits, done = torch.empty(len(precisions), len(images), len(bundle.manifest.labels)), 0
    for batch in run_images(engine, bundle, images, precisions) if len(images) else ():
        logits[:, done : done + batch.shape[1]] = batch
        done += batch.shape[1]
    return logits


def _with_evidence(manifest: Manifest, evidence: Evidence) -> Manifest:
    int8 = manifest.int8 and manifest.int8.model_copy(update={"evidence": evidence})
    return manifest.model_copy(update={"int8": int8})

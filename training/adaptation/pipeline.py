"""From a labelled source and an unlabelled target to a bundle on disk."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import torch
from torch import Tensor

from modulation.adapters import make_adapter
from modulation.backbone import Backbone
from modulation.bundle import Bundle, adapter_of, read_bundle, write_bundle
from modulation.manifest import Manifest, Note, Preprocessing
from modulation.quantisation import zero_points
from training import defaults, int8
from training.adaptation.report import write_report
from training.adaptation.selection import Candidate, Outcome, transfer
from training.adaptation.settings import LARGEST_SIZE, Transfer, source_epochs
from training.adaptation.survey import batches
from training.console import note
from training.continuation import Start
from training.dataset import Dataset, image_sizes, open_dataset, open_unlabelled
from training.devices import find_device, training_on
from training.errors import DataError, TrainingError
from training.files import require_writable, write_atomically
from training.fitting import CALIBRATION_IMAGES, learn
from training.images import Images
from training.measurement import draft_manifest, measure_agreement, with_scales
from training.network import Network
from training.recipe import Recipe
from training.sources import training_files, training_splits
from training.validation import calibrate

FEWEST_TARGETS = 16
MOST_TARGETS = 10_000  # each round compares every pair of them
EVIDENCE_IMAGES = 2000


def adapt(
    source: Path,
    target: Path,
    output: Path,
    backbone: Backbone,
    recipe: Recipe,
    settings: Transfer,
    device: str = "auto",
    *,
    init: Bundle | None = None,
    report: Path | None = None,
) -> Outcome:
    """Write a bundle for `target`'s images to `output`. Raises DataError or TrainingError."""
    for path in filter(None, (output, report)):
        require_writable(path)
    where = find_device(device)
    with open_source(source, recipe, init) as dataset, open_target(target, dataset.preprocessing) as images:
        note(
            f"{len(dataset.labels)} classes, {len(dataset.train)} source and "
            f"{len(images)} target images, on {where}"
        )
        with training_on(where):
            recipe = complete(recipe, dataset, backbone, where, init)
            manifest = draft(backbone, dataset, recipe)
            network = train_source(dataset, backbone, recipe, where, init)
            outcome = transfer(network, dataset, images, recipe, settings)
            note(outcome.verdict)
            kept = outcome.candidates[outcome.kept]
            manifest, tensors = _finish(manifest, kept, backbone, images, recipe, where)
        if init and not outcome.transferred:  # with no shift, its calibration still holds
            manifest = manifest.model_copy(
                update=init.manifest.model_dump(include={"temperature", "threshold"})
            )
        record = _record(outcome, dataset, images, init)
        manifest = manifest.model_copy(update={"training": manifest.training | record})
        sample = images.subset(torch.arange(min(len(images), EVIDENCE_IMAGES)))
        manifest = measure_agreement(manifest, tensors, backbone, sample)
    write_atomically(output, data := write_bundle(manifest, tensors))
    if report:
        write_report(report, outcome, output.name, data)
    return outcome


@contextmanager
def open_source(source: Path, recipe: Recipe, init: Bundle | None = None) -> Iterator[Dataset]:
    splits = training_splits(source)
    if splits.multi_label:
        raise DataError(f"{splits.name} gives images several labels, and adapt needs one for each")
    if init:
        if init.manifest.method not in ("mad", "bn", "head") or init.manifest.task != "single-label":
            raise TrainingError(
                f"the bundle of --init is {init.manifest.task} with the method {init.manifest.method}; "
                "give a single-label one of mad, bn or head, or leave --init out"
            )
        preprocessing, known = init.manifest.preprocessing, init.manifest.labels
    else:
        size = recipe.image_size or min(defaults.image_size(image_sizes(splits.train)), LARGEST_SIZE)
        preprocessing, known = dataclasses.replace(recipe, image_size=size).preprocessing, ()
    with open_dataset(splits, preprocessing, known) as dataset:
        shown = {dataset.labels[index] for index in dataset.train.targets.unique()}
        if known and (odd := shown.symmetric_difference(known)):
            raise DataError(
                f"only one of {splits.name} and the bundle of --init has the class {min(odd)}; "
                "give the images that the bundle was trained on"
            )
        yield dataset


@contextmanager
def open_target(target: Path, preprocessing: Preprocessing) -> Iterator[Images]:
    """Its images in the order of their hashes, so that no name can reach the result."""
    with open_unlabelled(training_files(target), preprocessing) as images:
        if len(images) < FEWEST_TARGETS:
            raise DataError(
                f"{target} has {len(images)} readable images, and adapting needs {FEWEST_TARGETS}; "
                "collect a few hundred"
            )
        if len(images) > MOST_TARGETS:
            note(f"using {MOST_TARGETS:,} of the {len(images):,} target images")
        yield images.subset(torch.arange(min(len(images), MOST_TARGETS)))


def complete(
    recipe: Recipe, dataset: Dataset, backbone: Backbone, device: torch.device, init: Bundle | None = None
) -> Recipe:
    """`recipe` with all that it leaves to the data, or to the bundle that is the source stream."""
    epochs = recipe.epochs or source_epochs(recipe.batches(len(dataset.train)))
    recipe = dataclasses.replace(recipe, epochs=epochs, image_size=dataset.preprocessing.height)
    if init:
        # The other methods have no α, which starts as all ones at any rank.
        rank = init.manifest.rank if init.manifest.method == "mad" else recipe.rank
        recipe = dataclasses.replace(Start(init).recipe(recipe), method="mad", rank=rank)
    return defaults.complete(recipe, dataset.train, backbone, device)


def draft(backbone: Backbone, dataset: Dataset, recipe: Recipe) -> Manifest:
    """The manifest of a candidate without residuals."""
    record: dict[str, Note] = {name: getattr(recipe, name) for name in ("seed", "batch_size", "flip")}
    record |= {"source_epochs": recipe.epochs, "modserve": version("modserve")}
    return draft_manifest(backbone, dataset, method="rpt", rank=recipe.rank, training=record)


def train_source(
    dataset: Dataset, backbone: Backbone, recipe: Recipe, device: torch.device, init: Bundle | None = None
) -> Network:
    generator = torch.Generator().manual_seed(recipe.seed)
    network = Network(backbone, make_adapter("mad", recipe.rank), len(dataset.labels), device, generator)
    if init:
        network.load(init)
    else:
        learn(network, dataset.train, recipe, generator)
    return network


def as_saved(
    manifest: Manifest, candidate: Candidate, backbone: Backbone, device: torch.device
) -> tuple[Manifest, Network]:
    """The candidate's manifest, and the network that its file holds."""
    manifest = manifest.model_copy(update={"residual_ranks": candidate.residual_ranks})
    network = Network(backbone, adapter_of(manifest), len(manifest.labels), device, torch.Generator())
    network.load(read_bundle(write_bundle(manifest, candidate.tensors), backbone))
    return manifest, network


def _finish(
    manifest: Manifest,
    candidate: Candidate,
    backbone: Backbone,
    images: Images,
    recipe: Recipe,
    device: torch.device,
) -> tuple[Manifest, Mapping[str, Tensor]]:
    """With int8 scales for the target. No labels could fit a temperature for it, so that stays at 1."""
    manifest, network = as_saved(manifest, candidate, backbone, device)
    sample = images.subset(torch.arange(min(len(images), CALIBRATION_IMAGES)))
    has_int8 = bool(zero_points(backbone.plan))
    # Rounding is not balanced: that nudges the filters, and no label could show what the nudges cost.
    scales = int8.calibrate(network, batches(network, sample, recipe.batch_size)) if has_int8 else {}
    manifest = calibrate(manifest, torch.empty(0, len(manifest.labels)), torch.empty(0))
    return with_scales(manifest, scales), network.tensors()


def _record(outcome: Outcome, dataset: Dataset, target: Images, init: Bundle | None) -> dict[str, Note]:
    record: dict[str, Note] = {"kept": outcome.kept, "verdict": outcome.verdict}
    record |= {"source_images": len(dataset.train), "target_images": len(target)}
    if init:
        record |= {"init": init.digest, "source_epochs": 0}
    if outcome.kept == "transfer":
        settings = dataclasses.asdict(outcome.settings)
        record |= {name: value for name, value in settings.items() if value is not None}
    return record

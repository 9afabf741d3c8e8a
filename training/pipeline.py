"""From labelled images to a bundle on disk."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path

import torch
from torch import Tensor

from modulation.adapters import RANKED
from modulation.backbone import Backbone
from modulation.bundle import Bundle, adapter_of, write_bundle
from modulation.engines.base import Engine
from modulation.manifest import MAX_SIDE, Manifest, Note
from training import defaults
from training.console import note, silence
from training.continuation import Start
from training.dataset import Dataset, image_sizes, open_dataset
from training.devices import training_on
from training.errors import TrainingError
from training.files import require_writable, write_atomically
from training.fitting import fit
from training.measurement import draft_manifest, measure, with_scales
from training.network import Network
from training.recipe import Recipe
from training.sources import training_splits
from training.team import Team, join


def train(
    data: Path,
    output: Path,
    backbone: Backbone,
    recipe: Recipe,
    device: str = "auto",
    *,
    start: Start | None = None,
    resume: bool = True,
    engine: Engine | None = None,
    encode: Callable[[Manifest, dict[str, Tensor]], bytes] = write_bundle,
) -> Manifest | None:
    """Train a bundle, measure it as saved, and write it to `output`. Raises DataError or TrainingError.

    `encode` makes the file's bytes. Under torchrun only the first process measures and writes, and the
    others return None.
    """
    checkpoint = output.parent / f"{output.name}.checkpoint"
    with ExitStack() as stack:
        # The team parts before the measuring, which may outlast its timeout.
        with join(device) as team, silence(not team.leads):
            if team.leads:
                require_writable(output)
                if not resume:
                    checkpoint.unlink(missing_ok=True)
            dataset, recipe = stack.enter_context(_prepare(data, recipe, start))
            init = start.bundle if start else None
            manifest, tensors = fit_bundle(
                dataset, backbone, recipe, team.device, init=init, checkpoint=checkpoint, team=team
            )
        if not team.leads:
            return None
        manifest = measure(manifest, tensors, backbone, dataset, engine)
    write_atomically(output, encode(manifest, tensors))
    checkpoint.unlink(missing_ok=True)
    return manifest


def fit_bundle(
    dataset: Dataset,
    backbone: Backbone,
    recipe: Recipe,
    device: torch.device | str,
    *,
    init: Bundle | None = None,
    checkpoint: Path | None = None,
    team: Team | None = None,
) -> tuple[Manifest, dict[str, Tensor]]:
    """A bundle that is trained but not yet measured. The data set may serve any number of such calls."""
    device = torch.device(device)
    note(
        f"{len(dataset.labels)} classes, {len(dataset.train)} training and "
        f"{len(dataset.val)} validation images, on {device}"
    )
    recipe = dataclasses.replace(recipe, image_size=recipe.image_size or dataset.preprocessing.height)
    with training_on(device):
        recipe = defaults.complete(recipe, dataset.train, backbone, device)
        recipe = team.leaders(recipe) if team else recipe  # machines may round differently
        manifest = _draft(backbone, dataset, recipe, init)
        generator = torch.Generator().manual_seed(recipe.seed)
        network = Network(backbone, adapter_of(manifest), len(dataset.labels), device, generator)
        if init:
            network.load(init)
        scales = fit(network, dataset.train, recipe, generator, checkpoint=checkpoint, team=team)
    return with_scales(manifest, scales), network.tensors()


@contextmanager
def _prepare(data: Path, recipe: Recipe, start: Start | None) -> Iterator[tuple[Dataset, Recipe]]:
    """The decoded data set, and the recipe with the size at which it was decoded."""
    if start:
        old, recipe = start.bundle.manifest, start.recipe(recipe)
        start.check_task(splits := training_splits(data, multi_label=old.task == "multi-label"))
        opened = open_dataset(splits, start.decoding(recipe), old.labels)
    else:
        splits = training_splits(data)
        size = recipe.image_size or defaults.image_size(image_sizes(splits.train))
        if size + recipe.margin > MAX_SIDE:
            raise TrainingError(f"with this preset, --image-size can be {MAX_SIDE - recipe.margin} at most")
        recipe = dataclasses.replace(recipe, image_size=size)
        opened = open_dataset(splits, recipe.decoding)
    with opened as dataset:
        if start:
            start.check_classes(dataset)
        yield dataset, recipe


def _draft(backbone: Backbone, dataset: Dataset, recipe: Recipe, init: Bundle | None) -> Manifest:
    record: dict[str, Note] = {name: v for name, v in dataclasses.asdict(recipe).items() if v is not None}
    for name in ("method", "rank", "image_size"):  # these have fields of their own
        record.pop(name, None)
    record |= {"train_images": len(dataset.train), "val_images": len(dataset.val)}
    if init:
        record["init"] = init.digest
    decoded = dataset.preprocessing
    # Images that were decoded with a margin, to be cropped at random, are served without it.
    served = recipe.preprocessing if decoded == recipe.decoding else decoded
    return draft_manifest(
        backbone,
        dataset,
        method=recipe.method,
        rank=recipe.rank if recipe.method in RANKED else None,
        residual_ranks=init.manifest.residual_ranks if init else {},
        preprocessing=served,
        training=record | {"modserve": version("modserve")},
    )

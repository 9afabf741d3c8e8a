"""Accuracy on a target whose labels `modserve adapt` never sees, beside what simpler things reach.

    python -m benchmarks.adaptation digits SVHN MNIST
    python -m benchmarks.adaptation office AMAZON WEBCAM

Each set is class folders under `train` and `test`. The target's `train` is adapted to, and its `test` scored.
The `no-shift` rows adapt to one half of the source's `test`, and score the other.
Without --backbone, `digits` trains a LeNet on the source and adapts that, and `office` adapts ResNet-50.
"""

import argparse
import dataclasses
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import torch

from benchmarks.table import Table
from modulation.backbone import Backbone, load_backbone
from modulation.bundle import write_bundle
from training import defaults
from training.adaptation import pipeline
from training.adaptation.selection import Candidate, Outcome, transfer
from training.adaptation.settings import PRESETS, SOURCE, Transfer
from training.adaptation.survey import survey
from training.dataset import Dataset, open_dataset
from training.devices import find_device, training_on
from training.images import Images
from training.network import Network
from training.pretraining import FROM_SCRATCH, pretrain
from training.recipe import Recipe
from training.sources import training_splits

BACKBONES = {"digits": "lenet", "office": "resnet50"}
SIZES = {"digits": 32, "office": None}
ROWS = ("default", "paper", "no-lasso", "skew", "no-shift", "no-shift-skew", "no-shift-forced", "train")
COMMON_CLASSES, COMMON_SHARE = 3, 0.8

Row = dict[str, object]


@dataclasses.dataclass
class Trial:
    """One source stream, which every row starts from."""

    dataset: Dataset
    recipe: Recipe
    source: Network

    def adapt(self, target: Images, settings: Transfer) -> Outcome:
        unlabelled = dataclasses.replace(target, targets=torch.full_like(target.targets, -1))
        return transfer(self.source, self.dataset, unlabelled, self.recipe, settings)

    def row(self, outcome: Outcome, test: Images, common: torch.Tensor | None = None) -> Row:
        """Each candidate's accuracy, as its file holds it."""
        backbone, kept = self.source.backbone, outcome.candidates[outcome.kept]
        draft = pipeline.draft(backbone, self.dataset, self.recipe)

        def score(candidate: Candidate | None) -> float | str:
            if not candidate:
                return "not run"
            return accuracy(
                pipeline.as_saved(draft, candidate, backbone, self.source.device)[1], test, common
            )

        scores = {kind: score(outcome.candidates.get(kind)) for kind in ("source", "statistics", "transfer")}
        manifest = draft.model_copy(update={"residual_ranks": kept.residual_ranks})
        return scores | {
            "kept": outcome.kept,
            "result": scores[outcome.kept],
            "shift": f"{outcome.shift.chance:.2f}" if outcome.shift else "not tested",
            "coherence": " ".join(f"{c.standing.coherence:.2f}" for c in outcome.candidates.values()),
            "removed, %": 100 * (1 - outcome.sizes[1] / outcome.sizes[0]),
            "kB": len(write_bundle(manifest, kept.tensors)) // 1000,
        }


def accuracy(network: Network, test: Images, common: torch.Tensor | None = None) -> float:
    """In per cent. With `common` classes, their images weigh as much as they do in a skewed target."""
    right = (survey(network, network.filters(), test, 64).answers == test.targets).double()
    if common is None:
        return 100 * right.mean().item()
    inside = torch.isin(test.targets, common)
    return 100 * right[~inside].mean().lerp(right[inside].mean(), COMMON_SHARE).item()


def skewed(images: Images, seed: int) -> tuple[Images, torch.Tensor]:
    """All images of the three largest classes and a few of the others, and those classes. Ties go by seed."""
    generator = torch.Generator().manual_seed(seed)
    counts = images.targets.bincount()
    common = (counts + torch.rand(len(counts), generator=generator)).topk(COMMON_CLASSES).indices
    order = torch.randperm(len(images), generator=generator)
    inside = torch.isin(images.targets[order], common)
    others = round(int(inside.sum()) * (1 - COMMON_SHARE) / COMMON_SHARE)
    return images.subset(torch.cat([order[inside], order[~inside][:others]])), common


def rows(arguments: argparse.Namespace, seed: int) -> Iterator[tuple[str, Row]]:
    device = find_device(arguments.device)
    name = arguments.backbone or BACKBONES[arguments.experiment]
    recipe = dataclasses.replace(
        SOURCE, seed=seed, image_size=arguments.image_size or SIZES[arguments.experiment]
    )
    with training_on(device), ExitStack() as stack:
        dataset = stack.enter_context(pipeline.open_source(arguments.source, recipe))

        def labelled(folder: Path) -> Images:
            """The whole folder, with the source's classes."""
            splits = training_splits(folder)._replace(val=[])
            return stack.enter_context(open_dataset(splits, dataset.preprocessing, dataset.labels)).train

        backbone = (
            lenet(arguments.source, recipe, arguments.device) if name == "lenet" else load_backbone(name)
        )
        recipe = pipeline.complete(recipe, dataset, backbone, device)
        trial = Trial(dataset, recipe, pipeline.train_source(dataset, backbone, recipe, device))
        target = stack.enter_context(pipeline.open_target(arguments.target / "train", dataset.preprocessing))
        test, default = labelled(arguments.target / arguments.split), PRESETS["default"]
        for row in arguments.rows:
            match row:
                case "default" | "paper":
                    yield row, trial.row(trial.adapt(target, PRESETS[row]), test)
                case "no-lasso":
                    yield row, trial.row(trial.adapt(target, dataclasses.replace(default, shrink=0)), test)
                case "skew":
                    images, common = skewed(labelled(arguments.target / "train"), seed)
                    yield row, trial.row(trial.adapt(images, default), test, common)
                case "no-shift" | "no-shift-skew" | "no-shift-forced":
                    own = labelled(
                        arguments.source / "test"
                    )  # its val is what the test for a shift compares with
                    new, held = (own.subset(torch.arange(start, len(own), 2)) for start in (0, 1))
                    images, common = skewed(new, seed) if row == "no-shift-skew" else (new, None)
                    settings = dataclasses.replace(default, force=row == "no-shift-forced")
                    yield row, trial.row(trial.adapt(images, settings), held, common)
                case "train":
                    usual = Recipe(seed=seed, image_size=recipe.image_size)
                    usual = defaults.complete(usual, dataset.train, backbone, device)
                    yield (
                        row,
                        {"source": accuracy(pipeline.train_source(dataset, backbone, usual, device), test)},
                    )


def lenet(source: Path, recipe: Recipe, device: str) -> Backbone:
    """It has no published weights, so it learns the source from random ones."""
    scratch = dataclasses.replace(FROM_SCRATCH, seed=recipe.seed, image_size=recipe.image_size, epochs=20)
    with tempfile.TemporaryDirectory() as folder:
        pretrain(source, file := Path(folder, "lenet.safetensors"), "lenet", scratch, device)
        return load_backbone(str(file))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("experiment", choices=BACKBONES)
    add("source", type=Path)
    add("target", type=Path)
    add("--backbone", metavar="NAME|FILE")
    add("--image-size", type=int)
    add("--rows", nargs="+", choices=ROWS, default=ROWS[:2])
    add("--seeds", nargs="+", type=int, default=[0, 1])
    add("--split", choices=("test", "val"), default="test", help="use val to choose settings")
    add("--device", default="auto")
    add("--output", type=Path, default=Path("build/adaptation.md"))
    arguments = parser.parse_args()
    table = Table(arguments.output)
    for seed in arguments.seeds:
        start = time.perf_counter()  # a seed's first row includes the source stream
        for name, row in rows(arguments, seed):
            table.add({"row": name, "seed": seed} | row | {"s": round(time.perf_counter() - start)})
            start = time.perf_counter()


if __name__ == "__main__":
    main()

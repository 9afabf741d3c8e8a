"""One training run of a comparison, and its test. Both leave files, so a comparison that stops can go on."""

import json
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from modulation.backbone import Backbone, load_backbone
from modulation.bundle import read_bundle, write_bundle
from modulation.engines.base import Engine
from modulation.engines.select import open_engine
from modulation.manifest import Method
from training.console import silence
from training.dataset import Dataset, open_dataset
from training.description import summarise
from training.errors import DivergenceError
from training.evaluation import evaluate
from training.evidence import count_views, run_images
from training.files import write_atomically
from training.measurement import measure
from training.pipeline import fit_bundle
from training.recipe import Recipe
from training.validation import given_labels, overlap, tally, true_labels

Row = dict[str, Any]


class Set(NamedTuple):
    path: Path  # holds train, val and test
    size: int

    @classmethod
    def parse(cls, text: str) -> "Set":
        path, size = text.rsplit(":", 1)
        return cls(Path(path), int(size))

    @property
    def name(self) -> str:
        return self.path.name


class Run(NamedTuple):
    data: Set
    method: Method
    rank: int | None = Recipe.rank
    rate: float | None = None
    seed: int = 0
    int8: bool = False  # whether it may earn int8, whose evidence takes longer than training on a GPU

    @property
    def name(self) -> str:
        return "-".join(map(str, (self.data.name, self.data.size, *self[1:])))


class Bench(NamedTuple):
    """What all runs share. A worker keeps the backbone and the decoded sets from run to run."""

    folder: Path
    backbone: str
    device: str
    epochs: int | None

    def train(self, run: Run) -> bytes:
        """Returns the bundle."""
        path = self.folder / f"{run.name}.safetensors"
        if not path.exists():
            (backbone, engine), (dataset, _) = _opened(self.backbone), _decoded(run.data)
            options = {name: value for name, value in run._asdict().items() if name != "data"}
            recipe = Recipe(image_size=run.data.size, epochs=self.epochs, **options)
            with silence(True):
                manifest, tensors = fit_bundle(dataset, backbone, recipe, self.device)
                manifest = measure(manifest, tensors, backbone, dataset, engine)
            write_atomically(path, write_bundle(manifest, tensors))
        return path.read_bytes()

    def validate(self, run: Run) -> float:
        """The accuracy over views of the validation images, or 0 if training diverges."""
        (backbone, engine), val = _opened(self.backbone), _decoded(run.data)[0].val
        try:
            bundle = read_bundle(self.train(run), backbone)
        except DivergenceError:
            return 0
        views = range(count_views(len(val)))
        logits = torch.cat([x[0] for view in views for x in run_images(engine, bundle, val, ["fp32"], view)])
        truth = true_labels(torch.cat([val.targets] * len(views)), bundle.manifest)
        return overlap(tally(given_labels(logits, bundle.manifest), truth))

    def test(self, run: Run) -> Row:
        """Train if need be, and then read the test images, in the precision that a server would choose."""
        path = self.folder / f"{run.name}.json"
        if not path.exists():
            (backbone, engine), saved = _opened(self.backbone), self.train(run)
            bundle = read_bundle(saved, backbone)
            manifest = bundle.manifest
            evaluation = evaluate(engine, bundle, run.data.path)
            row = {
                "accuracy": evaluation.accuracy,
                "calibration_error": evaluation.calibration_error,
                "precision": evaluation.precision,
                "budget": summarise(saved)["budget"]["share"],
                "bytes": len(saved),
                "training": manifest.training,
                "evidence": manifest.int8 and manifest.int8.model_dump()["evidence"],
            }
            write_atomically(path, json.dumps(row).encode())
        return dict(json.loads(path.read_bytes()))


@cache
def _opened(name: str) -> tuple[Backbone, Engine]:
    backbone = load_backbone(name)
    return backbone, open_engine(backbone, device="cpu")


@cache
def _decoded(data: Set) -> tuple[Dataset, ExitStack]:
    stack = ExitStack()  # cached too, which keeps the data set open until the worker ends
    return stack.enter_context(open_dataset(data.path, Recipe(image_size=data.size).decoding)), stack

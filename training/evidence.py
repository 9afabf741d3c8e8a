"""Whether a saved bundle may be served in int8, measured on the engine that will serve it."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from modulation.bundle import Bundle
from modulation.engines.base import Engine, Work
from modulation.inference import batch_size
from modulation.manifest import Evidence, Manifest, Precision
from modulation.parallel import ordered_map
from training.augmentation import MILD, augment
from training.console import progress
from training.images import Images
from training.validation import given_labels, overlap, tally, true_labels

# Half a point of 200 views is one answer, which is chance. So small validation sets are seen several times.
WANTED_VIEWS = 2000
MAX_VIEWS_PER_IMAGE = 16
COMPARED: tuple[Precision, ...] = ("fp32", "int8")

Finder = Callable[[Precision, Tensor], Tensor]
"""Runs the training images at these indices, and says of each true label in turn whether it was given."""


def count_views(images: int) -> int:
    return min(MAX_VIEWS_PER_IMAGE, math.ceil(WANTED_VIEWS / images))


def run_images(
    engine: Engine, bundle: Bundle, images: Images, precisions: Sequence[Precision], view: int = 0
) -> Iterator[Tensor]:
    """Logits, [precisions, batch, classes], in the images' order. View 0 is the images as they are."""
    return (logits for _, logits in _run(engine, bundle, images, precisions, [view]))


def gather_evidence(
    engine: Engine,
    bundle: Bundle,
    manifest: Manifest,
    val: Images,
    plain: Tensor,
    train: Images | None = None,
) -> Evidence:
    """Compare int8 with fp32 once, on views that depend on nothing but the validation images.

    `plain` is their logits as they are, [COMPARED, images, classes], and `manifest` has the thresholds.
    Without `train` the images are unlabelled, and a class's recall is how often fp32 gives it.
    """
    answers = given_labels(plain, manifest)
    truth = answers[0] if train is None else true_labels(val.targets, manifest)
    tallies = _tallies(answers, truth)
    views = count_views(len(val))
    for indices, logits in _run(engine, bundle, val, COMPARED, range(1, views)):
        tallies += _tallies(given_labels(logits, manifest), truth[indices])
    fp32_accuracy, int8_accuracy, agreement = map(overlap, tallies)

    fp32_found, int8_found = (answers if train is None else answers & truth).sum(1)
    lost, images = fp32_found - int8_found, truth.sum(0)
    if train is None:
        harmed = int(_harmed(lost, images).sum())
    else:
        harmed = count_harmed(lost, images, train.targets, partial(_find, engine, bundle, manifest, train))
    return Evidence(
        views=views * len(val),
        fp32_accuracy=None if train is None else fp32_accuracy,
        int8_accuracy=None if train is None else int8_accuracy,
        agreement=agreement,
        classes_harmed=harmed,
    )


def count_harmed(lost: Tensor, images: Tensor, targets: Tensor, find: Finder) -> int:
    """The classes that int8 harms over both splits, given what each has `lost` of its validation `images`.

    int8 can lose only what it misses, so fp32 runs on just those training images that could change the count.
    """
    image, label = targets.nonzero().T if targets.ndim == 2 else (torch.arange(len(targets)), targets)
    images = images + label.bincount(minlength=len(images))
    int8 = find("int8", torch.arange(len(targets)))
    fp32, asked = torch.ones_like(int8), torch.zeros_like(int8)  # the worst case, until it is asked

    def harmed() -> Tensor:
        return _harmed(lost.index_add(0, label, fp32.long() - int8.long()), images)

    # First what int8 may have lost, then what it may have won back.
    for telling in (~int8, int8):
        if len(indices := image[telling & ~asked & harmed()[label]].unique()):
            now = torch.isin(image, indices)
            fp32[now], asked[now] = find("fp32", indices), True
    return int(harmed().sum())


def _harmed(lost: Tensor, images: Tensor) -> Tensor:
    return (lost > 1) & (50 * lost > images)


def _find(
    engine: Engine, bundle: Bundle, manifest: Manifest, train: Images, precision: Precision, indices: Tensor
) -> Tensor:
    images = train.subset(indices)
    found = (
        given_labels(logits[0], manifest)[true_labels(images.targets[batch], manifest)].tolist()
        for batch, logits in _run(engine, bundle, images, [precision], [0])
    )
    return torch.tensor([hit for hits in found for hit in hits], dtype=torch.bool)


def _tallies(answers: Tensor, truth: Tensor) -> Tensor:
    fp32, int8 = answers
    return torch.stack([tally(fp32, truth), tally(int8, truth), tally(fp32, int8)])


def _run(
    engine: Engine, bundle: Bundle, images: Images, precisions: Sequence[Precision], views: Sequence[int]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each batch's indices and logits, view by view, on one pool of threads."""
    size = bundle.manifest.preprocessing
    # A recipe that crops at random keeps a margin round what is served.
    top, left = (images.shape[0] - size.height) // 2, (images.shape[1] - size.width) // 2
    # The engine plans once for each size of batch, and splits one that is not a power of two.
    batches = torch.arange(len(images)).split(1 << batch_size(engine, bundle, len(images)).bit_length() - 1)

    def load() -> Iterable[tuple[Tensor, Tensor]]:
        for view in views:
            generator = torch.Generator().manual_seed(view)
            for indices in batches:
                pixels = images.pixels(indices)[:, top : top + size.height, left : left + size.width]
                yield indices, augment(pixels, MILD, generator).round().byte() if view else pixels

    def run(batch: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        pixels = batch[1].contiguous().numpy()
        outputs = engine.run([Work(bundle, precision, pixels) for precision in precisions], alone=False)
        return batch[0], torch.stack([torch.tensor(output.logits) for output in outputs])

    yield from progress(
        ordered_map(run, load(), engine.lanes), "measuring", len(views) * len(batches), "batch"
    )

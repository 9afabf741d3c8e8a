"""How a bundle is trained."""

import math
from dataclasses import dataclass
from typing import Literal

from modulation.manifest import Method, Preprocessing

Algorithm = Literal["muon", "adam", "sgd"]
Schedule = Literal["triangle", "decathlon", "sketch"]

USUAL_SIZE = 224
SMALL_SIZE = 64  # below it the last layers see a single pixel, so even smaller images are enlarged to it
USUAL_BATCH = 32
WORK = 42_000 * 64**2  # in pixels seen: a few minutes of two cores
MIN_EPOCHS, MAX_EPOCHS = 10, 20
MIN_STEPS = 100

# Each method's peak rate, for SMALL_SIZE, USUAL_BATCH and MIN_EPOCHS.
# What is added to a filter has to move far less than what multiplies it.
RATES: dict[Method, float] = {
    "mad": 0.018,
    "mad+parallel": 0.018,
    "mad+wtpb": 0.018,
    "rpt": 0.018,
    "centre": 0.036,
    "series": 0.0015,
    "parallel": 0.001,
    "additive": 0.0003,
    "finetune": 0.0005,
    "piggyback": 0.0003,
    "wtpb": 0.001,
    "ba2": 0.0001,
    "bn": 0.015,
    "head": 0.005,
}

NORM_RATE = 0.007

# Shares of a backbone's weights, from its first filter on. In ResNet-18 they are the parts so named.
STEM, FIRST_STAGE = 0.001, 0.015

# A head that learns faster fits the images before the features have adapted.
HEAD_RATE, HEAD_WIDTH, HEAD_STEPS = 0.0005, 512, 300

# The shares of all steps after which the paper's schedules divide the rate by ten
DROPS: dict[Schedule, tuple[float, ...]] = {"decathlon": (80 / 140, 110 / 140), "sketch": (20 / 60, 40 / 60)}


@dataclass(frozen=True)
class Recipe:
    """The defaults are one recipe for every data set. `training.defaults` fills in what is left as None."""

    method: Method = "mad"
    rank: int | None = 36  # None is a full α
    image_size: int | None = None
    epochs: int | None = None
    flip: bool | None = None
    seed: int = 0
    batch_size: int = USUAL_BATCH  # over all processes

    optimiser: Algorithm = "muon"  # for the adapter's matrices; with Muon, all else gets Adam
    rate: float | None = None  # the peak, for what the method is named after; None is the method's own
    norm_rate: float | None = None  # None suits the size of the images and of the batch
    head_rate: float | None = None  # None suits the backbone's width and the length of the run
    one_rate: bool = False  # every parameter gets `rate`
    weight_decay: float = 0.0
    schedule: Schedule = "triangle"
    warm_up: float = 0.3  # the share of a triangle's steps in which the rates rise
    frozen: float | None = None  # the first filters, up to this share of all weights, are left as they are
    start: float = 1.0  # α starts at this multiple of the identity
    int8: bool = True  # whether the result is readied for int8

    smoothing: float = 0.2
    dropout: float = 0.2  # of the features that the head reads
    balance: float = 0.5  # 0 draws all images equally often, and 1 all classes

    warp: float = 0.12  # the most that augmentation shifts, turns or shears, relative to half the side
    zoom: float = 0.25  # the same for enlarging the middle
    light: float = 0.3  # the logarithm of the most that it scales brightness or contrast
    colour: float = 0.1  # the same for each colour channel
    fit: Literal["stretch", "crop"] = "stretch"
    margin: int = 0  # images are decoded this many pixels larger, and cropped at random

    @property
    def side(self) -> int:
        return self.image_size or USUAL_SIZE

    @property
    def preprocessing(self) -> Preprocessing:
        """How the bundle reads images: the centre of what `decoding` gives."""
        kept = self.side / (self.side + self.margin)
        return Preprocessing(height=self.side, width=self.side, fit=self.fit, crop_fraction=kept)

    @property
    def decoding(self) -> Preprocessing:
        """How training reads images."""
        return Preprocessing(height=self.side + self.margin, width=self.side + self.margin, fit=self.fit)

    @property
    def pace_for_side(self) -> float:
        """The nearer images are to the size that backbones know, the less their features should change."""
        return SMALL_SIZE / min(max(self.side, SMALL_SIZE), USUAL_SIZE)

    @property
    def pace_for_epochs(self) -> float:
        """The more often a run sees each image, the larger the steps after which it ends best."""
        return min(max(self.epochs or MIN_EPOCHS, MIN_EPOCHS), MAX_EPOCHS) / MIN_EPOCHS

    @property
    def frozen_share(self) -> float:
        """A small image has whole shapes where the first stage expects textures, so that has to learn too."""
        if self.frozen is not None:
            return self.frozen
        return STEM if self.side <= SMALL_SIZE else FIRST_STAGE

    def batches(self, images: int) -> int:
        """Steps in an epoch."""
        return math.ceil(images / self.batch_size)

    def epochs_for(self, images: int) -> int:
        """A set that is quick to pass over gets more passes."""
        affordable = min(max(round(WORK / (images * self.side**2)), MIN_EPOCHS), MAX_EPOCHS)
        return self.epochs or max(affordable, math.ceil(MIN_STEPS / self.batches(images)))

    def head_rate_for(self, width: int, steps: int) -> float:
        """Logits grow with the features that they add up, and must still arrive in a run under HEAD_STEPS."""
        return self.head_rate or HEAD_RATE * HEAD_WIDTH / width * max(1, HEAD_STEPS / max(steps, MIN_STEPS))

    def share_of_peak(self, step: int, steps: int) -> float:
        """The schedule of the rates. A triangle is a straight rise and a straight fall."""
        if self.schedule != "triangle":
            return 0.1 ** sum(step >= round(share * steps) for share in DROPS[self.schedule])
        peak = max(1, math.ceil(self.warm_up * steps))
        return min((step + 1) / peak, (steps - step) / (steps - peak + 1))

"""The steps in which both streams learn, and the proximal steps between them."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from training.adaptation.losses import Discriminator, guess_loss, information_loss, stream_loss
from training.adaptation.settings import Transfer
from training.adaptation.streams import Filters, Streams
from training.adaptation.survey import Survey, survey
from training.augmentation import distort
from training.batches import Batch, Batches
from training.devices import fast_dtype
from training.fitting import NORM_IMAGES, settle_norms
from training.images import Images
from training.learner import classification_loss
from training.network import Network
from training.optimisers import make_optimisers, set_rates
from training.recipe import Recipe

NORM_BATCHES = 4  # run as one, which without gradients takes no more memory than a step
SOURCE_SHARE = 4  # a step takes one source image for this many target images


class Descent:
    def __init__(
        self,
        streams: Streams,
        source: Images,
        target: Images,
        recipe: Recipe,
        settings: Transfer,
        generator: torch.Generator,
    ) -> None:
        self.steps = settings.steps_for(recipe.batches(len(target)))
        self._streams, self._source, self._target = streams, source, target
        self._settings, self._generator, self._device = settings, generator, streams.source.device
        recipe = dataclasses.replace(recipe, epochs=self.steps)  # more than the steps can use up
        self._source_recipe = dataclasses.replace(
            recipe, batch_size=max(2, recipe.batch_size // SOURCE_SHARE)
        )
        self._target_recipe = settings.target_recipe(recipe)
        self._source_batches = self._batches(source.targets, self._source_recipe).starting_at(0)
        self._rates = (recipe.share_of_peak(step, self.steps) for step in range(self.steps))

        counts = source.targets.bincount(minlength=len(streams.source.head["bias"])).clamp(min=1)
        self.shares = counts / counts.sum()
        self._drawn_shares = functional.normalize(self.shares ** (1 - settings.balance), 1, 0).to(
            self._device
        )
        self._discriminator = Discriminator.random(streams.source.backbone.width, self._device, generator)
        transforms = streams.transforms.values()
        groups = [
            (settings.a_rate, [matrix for t in transforms for matrix in (t.a1, t.a2)]),
            (settings.b_rate, [matrix for t in transforms for matrix in (t.b1, t.b2)]),
            (settings.d_rate, [t.d for t in transforms]),
            (settings.norm_rate, streams.own_norms()),
            (settings.discriminator_rate, list(self._discriminator.weights)),
        ]
        self._tuners = make_optimisers(streams.source, recipe)
        self._adam = torch.optim.Adam(
            [{"params": tensors, "peak": peak} for peak, tensors in groups],
            betas=(settings.momentum, 0.99),
            fused=True,
        )

    @torch.no_grad()
    def look(self, network: Network, filters: Filters, guesses: Tensor, *, last: bool) -> Survey:
        """Give a network the statistics of plain target images, drawn as training draws them, and run it."""
        recipe = self._target_recipe
        if not self._settings.anchored:
            images = NORM_IMAGES if last else NORM_BATCHES * recipe.batch_size
            sample = self._batches(guesses.argmax(1), recipe).sample(images)
            passes = sample.flatten().tensor_split(math.ceil(len(sample) / NORM_BATCHES))
            settle_norms(network, filters, (self._target.pixels(part).to(self._device) for part in passes))
        return survey(network, filters, self._target, recipe.batch_size)

    def round(self, guesses: Tensor) -> Iterator[Tensor]:
        """Take one round's Adam steps, yielding each loss."""
        batches = self._batches(guesses.argmax(1), self._target_recipe).starting_at(0)
        for batch in itertools.islice(batches, self.steps // self._settings.rounds):
            loss = self._loss(next(self._source_batches), batch, guesses[batch.indices].to(self._device))
            loss.backward()
            share = torch.tensor(next(self._rates), device=self._device)
            set_rates(self._tuners, self._settings.tuning * share)
            set_rates([self._adam], share)
            for optimiser in (*self._tuners, self._adam):
                optimiser.step()
                optimiser.zero_grad()
            yield loss.detach()

    def prune(self, budget: float) -> None:
        """The proximal step. Adam keeps its moments for the rows and columns that stay."""
        successors, state = {}, self._adam.state
        for old, new, cut in self._streams.prune(budget):
            successors[old] = new
            state[new] = {
                key: cut(value) if value.ndim else value for key, value in state.pop(old, {}).items()
            }
        for group in self._adam.param_groups:
            group["params"] = [successors.get(tensor, tensor) for tensor in group["params"]]

    def _batches(self, classes: Tensor, recipe: Recipe) -> Batches:
        return Batches(classes, 0, recipe, self._generator)

    def _loss(self, labelled: Batch, unlabelled: Batch, guesses: Tensor) -> Tensor:
        streams, settings, weights = self._streams, self._settings, self._streams.weights()
        pixels = self._views(self._source, labelled, self._source_recipe)
        unknown = self._views(self._target, unlabelled, self._target_recipe)
        momentum = None if settings.anchored else 0.0
        # Never fp16, which would need a scaler.
        with torch.autocast(self._device.type, torch.bfloat16, fast_dtype(self._device) == torch.bfloat16):
            source = streams.source.features(pixels, weights.source).float()
            target = streams.target.features(unknown, weights.target, momentum=momentum).float()
        labels = self._source.targets[labelled.indices].to(self._device)
        # Only labels teach the head. Guesses have to move the target's features to it.
        logits = functional.linear(target, *(x.detach() for x in streams.source.head.values()))
        telling_apart, discrepancy = self._discriminator.losses(source, target)
        return (
            classification_loss(streams.source.classify(source), labels, self._source_recipe.smoothing)
            + telling_apart
            + settings.discrepancy * discrepancy
            + settings.stream * stream_loss(weights.residuals.values())
            + settings.guesses * guess_loss(logits, guesses)
            + settings.information * information_loss(logits, self._drawn_shares)
        )

    def _views(self, images: Images, batch: Batch, recipe: Recipe) -> Tensor:
        return distort(images.pixels(batch.indices).to(self._device), batch.views.to(self._device), recipe)

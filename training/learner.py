"""One step of training, and all the state that steps leave behind."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from training.augmentation import distort
from training.batches import Batch, Examples
from training.devices import fast_dtype
from training.graphs import Recorded
from training.network import Network
from training.optimisers import make_optimisers, set_rates
from training.recipe import Recipe
from training.team import Team


class Learner:
    def __init__(self, network: Network, images: Examples, recipe: Recipe, team: Team) -> None:
        self._network, self._images, self._recipe, self._team = network, images, recipe, team
        self._dtype = fast_dtype(network.device)
        self._trained = {name: x for name, x in network.tensors().items() if x.requires_grad}
        self._optimisers = make_optimisers(network, recipe)
        self._scaler = torch.GradScaler(network.device.type, enabled=self._dtype == torch.float16)
        self._run = self._runner()

    def step(self, batch: Batch, share_of_peak: float) -> Tensor:
        """Returns the loss without waiting for the device."""
        indices, views, kept = map(self._team.share, batch)
        pixels, targets = self._images.pixels(indices), self._images.targets[indices]
        weight = len(indices) / len(batch.indices)
        return self._run(pixels, targets, views, kept, torch.tensor(weight), torch.tensor(share_of_peak))

    def state(self) -> dict[str, Tensor]:
        state = {f"network/{name}": tensor for name, tensor in self._network.tensors().items()}
        for name, tensor in self._trained.items():
            for number, optimiser in enumerate(self._optimisers):
                state |= {f"{number}/{name}/{key}": x for key, x in optimiser.state.get(tensor, {}).items()}
        scaler = self._scaler.state_dict()
        return state | {f"scaler/{key}": torch.tensor(x, dtype=torch.double) for key, x in scaler.items()}

    @torch.no_grad()
    def restore(self, state: Mapping[str, Tensor]) -> None:
        def under(prefix: str) -> dict[str, Tensor]:
            return {key.removeprefix(prefix): x for key, x in state.items() if key.startswith(prefix)}

        for name, tensor in self._network.tensors().items():
            tensor.copy_(state[f"network/{name}"])
        for name, tensor in self._trained.items():
            for number, optimiser in enumerate(self._optimisers):
                for key, saved in under(f"{number}/{name}/").items():
                    # Fused optimisers need their state laid out as its parameter is.
                    place = torch.empty_like(tensor if saved.ndim else saved, device=tensor.device)
                    optimiser.state[tensor][key] = place.copy_(saved)
        scaler = self._scaler.state_dict()
        self._scaler.load_state_dict({key: type(scaler[key])(x) for key, x in under("scaler/").items()})

    def _runner(self) -> Callable[..., Tensor]:
        device = self._network.device
        # fp16's scaler decides on the host whether to step, which a recording cannot.
        if device.type == "cuda" and self._team.size == 1 and not self._scaler.is_enabled():
            return Recorded(self._descend, device)
        return lambda *arguments: self._descend(*(x.to(device, non_blocking=True) for x in arguments))

    def _descend(
        self, pixels: Tensor, targets: Tensor, views: Tensor, kept: Tensor, weight: Tensor, share: Tensor
    ) -> Tensor:
        network, recipe = self._network, self._recipe
        for optimiser in self._optimisers:
            optimiser.zero_grad()  # a recording that failed halfway leaves gradients behind
        pixels = distort(pixels, views, recipe)
        filters, mixed = network.factors(), self._dtype != torch.float32
        with torch.autocast(network.device.type, self._dtype, enabled=mixed, cache_enabled=False):
            features = network.features(pixels, filters, momentum=0.1)
        logits = network.classify(features.float() * kept / (1 - recipe.dropout))
        loss = weight * classification_loss(logits, targets, recipe.smoothing)
        self._scaler.scale(loss).backward()
        loss = loss.detach()
        self._team.add_up([loss, *(x.grad for x in self._trained.values() if x.grad is not None)])
        set_rates(self._optimisers, share)
        for optimiser in self._optimisers:
            self._scaler.step(optimiser)
            optimiser.zero_grad()
        self._scaler.update()
        return loss


def classification_loss(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    """An image's mean. Sigmoids are not smoothed: a temperature could not take the offset out again."""
    if targets.ndim == 1:
        return functional.cross_entropy(logits, targets, label_smoothing=smoothing)
    return functional.binary_cross_entropy_with_logits(logits, targets.float(), reduction="sum") / len(logits)

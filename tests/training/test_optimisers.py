import pytest
import torch

from training.optimisers import Muon, peak_rate, set_rates
from training.recipe import Recipe

BETA, MASK, NORM = "adapter.layer2.0.conv1.beta", "adapter.conv1.mask", "norm.bn1.weight"


def step_for(*gradients):
    parameters = [torch.zeros_like(gradient, requires_grad=True) for gradient in gradients]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    optimiser = Muon([{"params": parameters, "peak": 1.0}], weight_decay=0)
    set_rates([optimiser], torch.tensor(1.0))
    optimiser.step()
    return [parameter.detach() for parameter in parameters]


@pytest.mark.parametrize("scale", [1e-8, 1.0, 1e4])
def test_muon_steps_about_equally_far_in_all_of_a_gradients_directions(scale):
    generator = torch.Generator().manual_seed(0)
    wide = torch.randn(8, 50, generator=generator) * torch.logspace(0, -1.5, 8)[:, None]
    gradients = scale * wide, scale * wide.T.contiguous(), scale * torch.randn(3, 3, generator=generator)
    for gradient, step in zip(gradients, step_for(*gradients), strict=True):
        left, _, right = torch.linalg.svd(gradient, full_matrices=False)
        sizes = -(left.T @ step @ right.T).diagonal() / (Muon.SIZE * max(step.shape) ** 0.5)
        assert 0.6 < sizes.min() <= sizes.max() < 1.3


def test_muon_stays_within_a_gradient_of_low_rank_and_still_without_one():
    generator = torch.Generator().manual_seed(0)
    single = torch.randn(36, 1, generator=generator) @ torch.randn(1, 512, generator=generator)
    step, none = step_for(single, torch.zeros(36, 512))
    assert torch.cosine_similarity(step.flatten(), -single.flatten(), 0) > 0.999
    assert not none.any()


@pytest.mark.parametrize(
    ("side", "epochs", "filters", "norms"),
    [
        (64, 10, 0.018, 0.007),
        (32, 2, 0.018, 0.007),
        (64, 20, 0.036, 0.007),
        (64, 500, 0.036, 0.007),
        (128, 10, 0.009, 0.0035),
        (1024, 14, 0.0072, 0.002),
    ],
)
def test_rates_fall_with_the_side_and_rise_with_the_epochs_within_bounds(side, epochs, filters, norms):
    recipe = Recipe(image_size=side, epochs=epochs)
    assert (peak_rate(BETA, recipe), peak_rate(NORM, recipe)) == pytest.approx((filters, norms))


def test_rates_that_are_given_are_kept_at_any_side_and_length():
    recipe = Recipe(image_size=224, epochs=20, rate=0.5, norm_rate=0.25)
    assert (peak_rate(BETA, recipe), peak_rate(NORM, recipe)) == pytest.approx((0.5, 0.25))


@pytest.mark.parametrize(
    ("method", "name"),
    [("piggyback", MASK), ("mad+wtpb", MASK), ("head", "head.weight"), ("bn", NORM)],
)
def test_masks_and_methods_without_filters_learn_as_fast_on_large_images(method, name):
    small, large = (peak_rate(name, Recipe(method, image_size=side)) for side in (64, 224))
    assert small == large

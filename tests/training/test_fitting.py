from dataclasses import replace
from typing import get_args

import pytest
import torch

from modulation.adapters import make_adapter
from modulation.bundle import read_bundle, write_bundle
from modulation.engines.base import Work
from modulation.engines.select import open_engine
from modulation.manifest import Manifest, Method
from modulation.synthetic import random_bundle
from tests.backbones import random_backbone, tiny_backbone
from tests.training.arrays import CPU, Arrays, logits, tinted, trained
from training.fitting import fit
from training.network import Network
from training.presets import PRESETS
from training.recipe import Recipe

QUICK = Recipe(rank=4, image_size=32, epochs=4, batch_size=8)
TRAIN, UNSEEN = tinted(torch.arange(24) % 3), tinted(torch.arange(12) % 3, seed=1)
DEVICES = [CPU, pytest.param(torch.device("cuda"), marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def tiny():
    return tiny_backbone("resnet")


class Interrupting(Arrays):
    """Stops the run when it has read a number of batches."""

    reads = 0

    def pixels(self, indices):
        self.reads -= 1
        if not self.reads:
            raise KeyboardInterrupt
        return super().pixels(indices)


def interrupt(backbone, recipe, device, checkpoint, steps):
    images = Interrupting(TRAIN.images, TRAIN.targets)
    images.reads = 3 + steps + 1  # identifying the run reads an epoch
    with pytest.raises(KeyboardInterrupt):
        trained(backbone, images, recipe, device, checkpoint=checkpoint)


def equal(first, second):
    return all(tensor.equal(second.tensors()[name]) for name, tensor in first.tensors().items())


@pytest.mark.parametrize("method", [method for method in get_args(Method) if method != "rpt"])
def test_every_method_learns_at_its_own_rate_and_moves_its_own_parameters(tiny, method):
    network = trained(tiny, TRAIN, replace(QUICK, method=method))
    assert logits(network, UNSEEN).argmax(1).eq(UNSEEN.targets).float().mean() > 0.6  # chance is a third
    start = Network(tiny, network.adapter, 3, CPU, torch.Generator().manual_seed(0))
    name = "layer4.0.downsample.0"
    assert not any(x.equal(start.layers[name][key]) for key, x in network.layers[name].items())


@pytest.mark.parametrize(
    ("method", "side", "first"),
    [("mad", 64, "layer1.0.conv1"), ("mad", 96, "layer2.0.conv1"), ("finetune", 96, "conv1")],
)
def test_the_larger_the_images_the_later_the_first_filter_that_moves(backbone, method, side, first):
    network = trained(backbone, TRAIN, replace(QUICK, method=method, image_size=side, epochs=1))
    moved = [not g.equal(backbone.filters[name]) for name, g in network.filters().items()]
    assert list(network.filters())[moved.index(True)] == first
    assert moved == sorted(moved)


def test_several_labels_are_learned_each_with_its_own_sigmoid(tiny):
    has = (torch.arange(32)[:, None] >> torch.arange(3)) % 2 == 1
    network = trained(tiny, tinted(has), replace(QUICK, epochs=10))
    assert (logits(network, tinted(has, seed=1)) > 0).eq(has).float().mean() > 0.9


def test_a_class_of_two_images_among_sixty_is_learned(tiny):
    network = trained(tiny, tinted(torch.tensor([0] * 30 + [1] * 30 + [2] * 2)), QUICK)
    assert logits(network, UNSEEN).argmax(1).equal(UNSEEN.targets)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("changes", "steps"),
    [({}, 4), ({"method": "finetune"}, 7), ({"optimiser": "sgd"}, 3)],
)
def test_an_interrupted_run_resumes_to_the_same_bytes(
    tiny, tmp_path, monkeypatch, capsys, device, changes, steps
):
    monkeypatch.setattr("training.checkpoint.SECONDS_BETWEEN_SAVES", 0)
    recipe, path = replace(QUICK, flip=True, **changes), tmp_path / "checkpoint"
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        interrupt(tiny, recipe, device, path, steps)
        resumed = trained(tiny, TRAIN, recipe, device, checkpoint=path)
        assert "resuming after step" in capsys.readouterr().err
        assert equal(resumed, trained(tiny, TRAIN, recipe, device))


@pytest.mark.parametrize("change", ["seed", "pixel", "damage"])
def test_a_checkpoint_of_anything_else_is_not_resumed(tiny, tmp_path, monkeypatch, capsys, change):
    monkeypatch.setattr("training.checkpoint.SECONDS_BETWEEN_SAVES", 0)
    recipe, path, images = replace(QUICK, epochs=1), tmp_path / "checkpoint", tinted(TRAIN.targets)
    interrupt(tiny, recipe, CPU, path, 2)
    if change == "seed":
        recipe = replace(recipe, seed=1)
    elif change == "pixel":
        images.images[-1, -1, -1, -1] += 1
    else:
        path.write_bytes(path.read_bytes()[:-100])
    assert equal(trained(tiny, images, recipe, checkpoint=path), trained(tiny, images, recipe))
    assert "starting afresh" in capsys.readouterr().err


def test_a_network_with_more_classes_starts_with_the_bundles_answers(tiny):
    bundle = read_bundle(random_bundle(tiny, size=(32, 32)), tiny)
    network = Network(tiny, bundle.adapter, 12, CPU, torch.Generator())
    network.load(bundle)
    (served,) = open_engine(tiny, device="cpu").run([Work(bundle, "fp32", UNSEEN.images.numpy())])
    expected = torch.nn.functional.pad(torch.tensor(served.logits), (0, 2))
    torch.testing.assert_close(logits(network, UNSEEN), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("architecture", ["lenet", "test_convnext", "test_efficientnet"])
def test_biases_layer_norms_and_depthwise_filters_are_served_as_trained(architecture):
    backbone, recipe = random_backbone(architecture), replace(QUICK, epochs=1)
    network = Network(backbone, make_adapter("mad", 4), 3, CPU, torch.Generator())
    fit(network, TRAIN, recipe, torch.Generator())
    manifest = Manifest(
        backbone=backbone.id, method="mad", rank=4, labels=("r", "g", "b"), preprocessing=recipe.preprocessing
    )
    bundle = read_bundle(write_bundle(manifest, network.tensors()), backbone)
    (served,) = open_engine(backbone, device="cpu").run([Work(bundle, "fp32", UNSEEN.images.numpy())])
    own = logits(network, UNSEEN)
    assert (torch.tensor(served.logits) - own).norm() < 0.02 * own.norm()


@pytest.mark.parametrize(
    ("name", "rates"),
    [("decathlon", {79: 0.1, 80: 0.01, 109: 0.01, 110: 0.001}), ("sketch", {19: 1e-3, 20: 1e-4, 40: 1e-5})],
)
def test_the_presets_follow_the_papers_schedules(name, rates):
    recipe = PRESETS[name]
    for epoch, rate in rates.items():
        assert recipe.rate * recipe.share_of_peak(7 * epoch, 7 * recipe.epochs) == pytest.approx(rate)


def test_the_sketch_preset_starts_alpha_at_the_papers_value(tiny):
    recipe = replace(PRESETS["sketch"], image_size=24, margin=8, epochs=1)
    for layer in trained(tiny, TRAIN, recipe).layers.values():
        assert (layer["alpha"] - 0.15).abs().max() < 0.01

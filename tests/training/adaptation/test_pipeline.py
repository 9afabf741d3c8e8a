import dataclasses
import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn

from modserve.cli import main
from modulation.architectures import create_network
from modulation.backbone import Backbone
from modulation.bundle import read_bundle, read_manifest, write_bundle
from modulation.engines.base import Work
from modulation.engines.select import open_engine
from modulation.synthetic import random_bundle
from tests.backbones import random_backbone
from training.adaptation import descent
from training.adaptation.pipeline import adapt, complete, open_source, open_target
from training.adaptation.settings import PRESETS, SOURCE, Transfer
from training.dataset import open_dataset
from training.errors import DataError, TrainingError
from training.pipeline import train

CLASSES = 4
RECIPE = dataclasses.replace(SOURCE, image_size=32, rank=4, epochs=8, flip=False, rate=0.03, head_rate=0.02)
BRIEF = Transfer(steps=4, rounds=2, residual_rank=8)


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    """Digits, more of the same, and others from a camera that sees them faint, red and striped."""
    root, digits = tmp_path_factory.mktemp("sets"), load_digits(n_class=CLASSES)
    parts = ["source/train"] * 160 + ["source/val"] * 60 + ["same"] * 60 + ["camera"] * 100
    for index, part in zip(np.random.default_rng(0).permutation(len(digits.target)), parts, strict=False):
        pixels = digits.images[index, :, :, None] / 16 * [255, 255, 255]
        if part == "camera":
            pixels = pixels * [0.5, 0.3, 0.3] + [90, 10, 30] + 25 * (np.arange(8)[:, None, None] % 2)
        path = root / part / str(digits.target[index]) / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(path)
    return root


@pytest.fixture(scope="module")
def tiny():
    """LeNet with BatchNorm, cut down until a run takes a second."""
    torch.manual_seed(0)
    network = create_network("lenet")
    network.conv1 = nn.Sequential(nn.Conv2d(3, 16, 4, 4, bias=False), nn.BatchNorm2d(16))
    network.conv2 = nn.Sequential(nn.Conv2d(16, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16))
    network.pool2, network.pool = nn.Identity(), nn.AdaptiveAvgPool2d(4)
    network.hidden = nn.Linear(16 * 4 * 4, 64)
    return Backbone("small", network)


@pytest.fixture(scope="module")
def init(sets, tiny):
    train(sets / "source", sets / "init.safetensors", tiny, RECIPE, "cpu")
    return read_bundle((sets / "init.safetensors").read_bytes(), tiny)


@pytest.fixture(scope="module")
def adapted(sets, tiny):
    output, settings = sets / "adapted.safetensors", Transfer(steps=24, rounds=4, residual_rank=8)
    outcome = adapt(sets / "source", sets / "camera", output, tiny, RECIPE, settings, report=sets / "r.html")
    return outcome, read_bundle(output.read_bytes(), tiny)


def serve(backbone, bundle, images):
    pixels = images.pixels(torch.arange(len(images))).numpy()
    (output,) = open_engine(backbone, device="cpu").run([Work(bundle, "fp32", pixels)], alone=True)
    return torch.tensor(output.logits)


def test_the_bundle_is_far_better_on_the_target_than_the_source_model(sets, tiny, adapted):
    outcome, bundle = adapted
    plain = bundle.manifest.model_copy(update={"residual_ranks": {}})
    source = read_bundle(write_bundle(plain, outcome.candidates["source"].tensors), tiny)
    with open_dataset(sets / "camera", bundle.manifest.preprocessing) as camera:
        before, after = (
            (serve(tiny, x, camera.train).argmax(1) == camera.train.targets).float().mean()
            for x in (source, bundle)
        )
    assert outcome.kept == "transfer"
    assert after > max(0.85, before + 0.2)


def test_the_saved_bundle_answers_as_the_trained_stream_did(sets, tiny, adapted):
    outcome, bundle = adapted
    with open_target(sets / "camera", bundle.manifest.preprocessing) as images:
        served, trained = serve(tiny, bundle, images), outcome.candidates["transfer"].target.logits
    assert (served - trained).norm() < 0.01 * trained.norm()  # the file holds fp16


def test_the_lasso_removes_its_share_and_the_bundle_has_the_ranks_that_are_left(adapted):
    outcome, bundle = adapted
    assert 0.5 < outcome.sizes[1] / outcome.sizes[0] <= 0.6
    assert bundle.manifest.residual_ranks == {name: min(x) for name, x in outcome.ranks[1].items() if min(x)}


def test_the_bundle_claims_no_accuracy(tiny, adapted):
    manifest = adapted[1].manifest
    assert not any("accuracy" in name for name in manifest.training)
    if "int8" in open_engine(tiny, device="cpu").precisions:
        evidence = manifest.int8.evidence
        assert (evidence.views, evidence.fp32_accuracy, evidence.int8_accuracy) == (1600, None, None)


def test_the_report_has_each_layers_ranks_and_the_features_before_and_after(sets, adapted):
    page, (start, end) = (sets / "r.html").read_text(), adapted[0].ranks
    for name in start:
        after = "{} × {}".format(*end[name]) if all(end[name]) else "shared"
        assert f">{name}</td><td>8 × 8</td><td>{after}<" in page
    assert re.findall('alt="(.*): the features', page) == ["Before", "After the transfer"]


def test_names_under_the_target_and_its_test_split_cannot_reach_the_bundle(sets, tiny, init, tmp_path):
    for number, path in enumerate(sorted((sets / "camera").glob("*/*"), key=lambda path: path.name)):
        (folder := tmp_path / "wrong" / "train" / str(number % CLASSES)).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder / f"{-number}.png")
    shutil.copytree(sets / "same", tmp_path / "wrong" / "test")
    for name, target in (("a", sets / "camera"), ("b", tmp_path / "wrong")):
        adapt(sets / "source", target, tmp_path / name, tiny, RECIPE, BRIEF, "cpu", init=init)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert read_manifest((tmp_path / "a").read_bytes()).residual_ranks


def test_with_no_shift_the_source_model_is_kept_unless_forced(sets, tiny, init, tmp_path, capsys):
    arguments = sets / "source", sets / "same", tmp_path / "out", tiny, RECIPE
    adapt(*arguments, BRIEF, init=init, report=tmp_path / "r.html")
    kept = read_bundle((tmp_path / "out").read_bytes(), tiny)
    assert "the target images look like the source" in capsys.readouterr().err
    assert "Kept the source model" in (tmp_path / "r.html").read_text()
    assert not kept.manifest.residual_ranks
    assert torch.equal(kept.norms, init.norms)
    assert torch.equal(kept.head, init.head)
    assert kept.manifest.temperature == init.manifest.temperature != 1
    assert kept.manifest.threshold == init.manifest.threshold
    assert "transfer" in adapt(*arguments, dataclasses.replace(BRIEF, force=True), init=init).candidates


def test_a_target_of_mostly_one_class_is_not_cut_up_among_the_others(sets, tiny, init, tmp_path):
    shutil.copytree(sets / "source/train/0", tmp_path / "zeros")
    settings = dataclasses.replace(BRIEF, steps=12, force=True)
    outcome = adapt(sets / "source", tmp_path / "zeros", tmp_path / "out", tiny, RECIPE, settings, init=init)
    assert outcome.settings.anchored
    assert outcome.candidates["transfer"].target.counts[0] >= outcome.candidates["source"].target.counts[0]
    assert torch.equal(read_bundle((tmp_path / "out").read_bytes(), tiny).norms[2:], init.norms[2:])


@pytest.mark.parametrize("fault", ["one class", "overflow"])
def test_a_collapse_stops_the_run_and_stays_out_of_the_bundle(sets, tiny, init, tmp_path, monkeypatch, fault):
    def ruinous(logits, shares):
        return -100 * logits[:, 0].mean() if fault == "one class" else logits.sum() * torch.inf

    monkeypatch.setattr(descent, "information_loss", ruinous)
    settings = Transfer(steps=16, rounds=4, residual_rank=8, norm_rate=0.5, force=True)
    output, report = tmp_path / "out", tmp_path / "r.html"
    outcome = adapt(sets / "source", sets / "same", output, tiny, RECIPE, settings, init=init, report=report)
    manifest = read_bundle(output.read_bytes(), tiny).manifest
    assert len(outcome.rounds) < 4
    assert not manifest.residual_ranks
    assert "collapsed" in manifest.training["verdict"]
    assert "collapsed" in report.read_text()


@pytest.mark.parametrize(("method", "rank"), [("mad", 4), ("bn", 2), ("head", 2)])
def test_the_rank_is_the_users_unless_the_bundle_of_init_has_one(sets, tiny, init, method, rank):
    start = init if method == "mad" else read_bundle(random_bundle(tiny, size=(32, 32), method=method), tiny)
    with open_source(sets / "source", RECIPE) as dataset:
        recipe = complete(dataclasses.replace(RECIPE, rank=2), dataset, tiny, torch.device("cpu"), start)
    assert (recipe.method, recipe.rank) == ("mad", rank)


def test_the_paper_preset_has_none_of_the_additions():
    paper = PRESETS["paper"]
    assert (paper.guesses, paper.information, paper.norm_rate, paper.balance) == (0, 0, 0, 0)
    assert paper.target_recipe(RECIPE) == dataclasses.replace(RECIPE, balance=0)


def test_inputs_that_cannot_work_are_refused_with_their_cause(sets, tiny, init, tmp_path):
    def attempt(source, target, init):
        adapt(source, target, tmp_path / "out", tiny, RECIPE, BRIEF, init=init)

    (tmp_path / "few").mkdir()
    shutil.copy(next((sets / "camera").glob("*/*")), tmp_path / "few")
    with pytest.raises(DataError, match="has 1 readable images, and adapting needs 16"):
        attempt(sets / "source", tmp_path / "few", init)
    with pytest.raises(DataError, match="does not exist; give a folder or a zip of images"):
        attempt(sets / "source", tmp_path / "missing", init)
    shutil.copytree(sets / "same", tmp_path / "other", ignore=shutil.ignore_patterns("3"))
    with pytest.raises(DataError, match="has the class 3; give the images that the bundle was trained on"):
        attempt(tmp_path / "other", sets / "camera", init)
    with pytest.raises(TrainingError, match="the method parallel; give"):
        attempt(
            sets / "source",
            sets / "camera",
            read_bundle(random_bundle(tiny, size=(32, 32), method="parallel"), tiny),
        )
    assert not (tmp_path / "out").exists()


def test_the_command_adapts_lenet_with_the_papers_losses(sets, tmp_path, capsys):
    random_backbone("lenet").save(lenet := tmp_path / "lenet.safetensors")
    words = ["adapt", sets / "source", sets / "camera", "-o", tmp_path / "out", "--backbone", lenet]
    words += ["--preset", "paper", "--image-size", 32, "--epochs", 2, "--steps", 6, "--shrink", 0.5]
    assert main(list(map(str, words))) == 0
    printed = capsys.readouterr()
    assert "round 4 of 6" in printed.err
    assert re.search(r"method +rpt.*\nverdict +\w+.*accuracy +not measured", printed.out, re.DOTALL)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--report", "out.txt"], "must end in .html"),
        (["--init", "out"], "would destroy an input"),
        (["--init", "old", "--epochs", "3"], "did you mean --steps"),
    ],
)
def test_a_mistake_on_the_command_line_gives_one_line(tmp_path, monkeypatch, capsys, options, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out").touch()
    assert main(["adapt", "source", "target", "-o", "out", *options]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line

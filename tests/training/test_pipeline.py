import dataclasses
import os

import pytest
import torch

from modulation.answers import answer
from modulation.bundle import read_bundle
from modulation.engines.base import Work
from modulation.engines.reference import ReferenceEngine
from modulation.engines.select import open_engine
from modulation.image import decode
from modulation.manifest import Preprocessing
from tests.backbones import random_backbone, tiny_backbone
from tests.training.drawings import (
    TINTS,
    draw_banner,
    draw_banners,
    draw_tinted,
    draw_tinted_table,
    save_digits,
)
from training.errors import DataError, TrainingError
from training.evaluation import evaluate
from training.files import write_atomically
from training.pipeline import train
from training.presets import PRESETS
from training.recipe import STEM, Recipe

QUICK = Recipe(image_size=32, epochs=5, batch_size=8, flip=False)
ONE_STEP = Recipe(image_size=32, epochs=1, flip=False)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("banners")
    for seed, (split, count) in enumerate({"train": 16, "val": 7, "test": 10}.items()):
        draw_banners(root / split, count, seed)
    return root


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Too small to have validation images."""
    return draw_banners(tmp_path_factory.mktemp("tiny"), 1)


@pytest.fixture(scope="module")
def engine(backbone):
    return open_engine(backbone, device="cpu")


@pytest.fixture(scope="module")
def trained(data, backbone, engine, tmp_path_factory):
    path = tmp_path_factory.mktemp("trained") / "banners.safetensors"
    train(data, path, backbone, QUICK, "cpu", engine=engine)
    return read_bundle(path.read_bytes(), backbone)


def test_a_wide_image_whose_class_shows_only_at_its_edge_gets_the_right_label(trained, engine, data):
    assert evaluate(engine, trained, data).accuracy == 1


def test_measuring_a_bundle_on_its_training_images_is_remarked_on(trained, engine, data, capsys):
    evaluate(engine, trained, data)
    assert "flatter" not in capsys.readouterr().err
    evaluate(engine, trained, data / "train")
    assert "these figures flatter it" in capsys.readouterr().err


def test_the_bundle_carries_its_measurements(trained, engine):
    manifest = trained.manifest
    assert manifest.training["val_accuracy"] == 1
    assert manifest.training["frozen"] == STEM
    assert manifest.temperature != 1
    assert manifest.threshold >= 0.75
    if "int8" in engine.precisions:
        assert manifest.int8.evidence.views == 14 * 16
        assert manifest.int8.rounding == "fine"
        assert engine.precision(manifest) == "int8"


def test_a_csv_of_several_labels_gives_a_bundle_that_names_all_that_show(tmp_path):
    engine = ReferenceEngine(backbone := tiny_backbone("resnet"))
    recipe = dataclasses.replace(QUICK, epochs=10, head_rate=0.01)
    manifest = train(draw_tinted_table(tmp_path), tmp_path / "out", backbone, recipe, "cpu", engine=engine)
    assert (manifest.task, len(manifest.thresholds)) == ("multi-label", 2)
    assert manifest.training["val_f1"] > 0.9
    bundle = read_bundle((tmp_path / "out").read_bytes(), backbone)
    for kind in TINTS:
        draw_tinted(tmp_path / "new.png", kind, 99)
        pixels = decode((tmp_path / "new.png").read_bytes(), manifest.preprocessing)
        (output,) = engine.run([Work(bundle, engine.precision(manifest), pixels[None])])
        assert ";".join(sorted(dict(answer(output.logits[0], manifest, 1).predictions))) == kind


def test_five_images_a_class_are_learned_with_no_option_given(tmp_path):
    engine = ReferenceEngine(backbone := tiny_backbone("resnet"))
    save_digits(tmp_path / "digits/train", slice(0, 125, 25))
    save_digits(tmp_path / "digits/test", slice(3, 100, 5))
    train(tmp_path / "digits", tmp_path / "out", backbone, Recipe(), "cpu", engine=engine)
    bundle = read_bundle((tmp_path / "out").read_bytes(), backbone)
    # With a larger set's epochs, or its rate for the head, under half are right.
    assert evaluate(engine, bundle, tmp_path / "digits").accuracy > 0.6


def test_a_preset_trains_with_a_margin_and_is_measured_without(data, backbone, engine, tmp_path):
    recipe = dataclasses.replace(PRESETS["decathlon"], method="bn", image_size=32, epochs=1)
    manifest = train(data, tmp_path / "out", backbone, recipe, "cpu", engine=engine)
    assert manifest.preprocessing == Preprocessing(height=32, width=32, fit="crop", crop_fraction=0.8)
    assert "val_accuracy" in manifest.training


def test_training_and_serving_leave_the_backbones_bytes_unchanged(trained, engine, data, backbone):
    evaluate(engine, trained, data)

    def contents(backbone):
        tensors = [*backbone.network.state_dict().values(), *backbone.filters.values(), backbone.norms]
        return [tensor.numpy().tobytes() for tensor in tensors]

    assert contents(backbone) == contents(random_backbone("resnet18"))


def test_a_seed_repeats_to_the_byte_and_another_does_not(tiny, backbone, engine, tmp_path):
    def run(seed):
        train(
            tiny, tmp_path / "out", backbone, dataclasses.replace(ONE_STEP, seed=seed), "cpu", engine=engine
        )
        return (tmp_path / "out").read_bytes()

    first = run(1)
    assert run(1) == first
    assert not read_bundle(run(2), backbone).parameters.equal(read_bundle(first, backbone).parameters)


@pytest.mark.parametrize("method", ["bn", "head"])
def test_the_lighter_methods_train_only_their_own_part(tiny, backbone, engine, tmp_path, method, capsys):
    train(
        tiny, tmp_path / "out", backbone, dataclasses.replace(ONE_STEP, method=method), "cpu", engine=engine
    )
    bundle = read_bundle((tmp_path / "out").read_bytes(), backbone)
    assert not len(bundle.parameters)
    assert bundle.norms.equal(backbone.norms) == (method == "head")
    assert bundle.head.any()
    assert not bundle.manifest.int8.earned
    assert "no validation images" in capsys.readouterr().err


def test_a_machine_without_int8_writes_no_evidence_and_says_so(data, backbone, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    manifest = train(data, tmp_path / "out", backbone, dataclasses.replace(ONE_STEP, method="head"), "cpu")
    assert manifest.int8.evidence is None
    assert "has no int8" in capsys.readouterr().err


@pytest.mark.parametrize("output", ["missing/out", "."])
def test_a_bad_output_path_fails_before_the_data_is_read(backbone, tmp_path, output):
    with pytest.raises(TrainingError, match="cannot write"):
        train(tmp_path / "no data", tmp_path / output, backbone, QUICK)


@pytest.mark.parametrize("device", ["tpu", "cuda:99"])
def test_a_missing_device_is_named(tiny, backbone, tmp_path, device):
    with pytest.raises(TrainingError, match=device):
        train(tiny, tmp_path / "out", backbone, QUICK, device)


def test_a_label_that_is_not_text_fails_before_training(backbone, tmp_path):
    draw_banner(draw_banners(tmp_path / "data", 1) / os.fsdecode(b"caf\xe9") / "a.png", "left", 0)
    with pytest.raises(DataError, match="caf"):
        train(tmp_path / "data", tmp_path / "out", backbone, QUICK)


def test_a_run_that_diverges_leaves_the_old_bundle(tiny, backbone, tmp_path):
    (tmp_path / "out").write_bytes(b"old")
    with pytest.raises(TrainingError, match="diverged"):
        train(tiny, tmp_path / "out", backbone, dataclasses.replace(QUICK, head_rate=1e38), "cpu")
    assert (tmp_path / "out").read_bytes() == b"old"


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError("no space left")

    (tmp_path / "out").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="no space"):
        write_atomically(tmp_path / "out", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision_steps_run(tiny, backbone, engine, tmp_path, monkeypatch, dtype):
    monkeypatch.setattr("training.learner.fast_dtype", lambda device: dtype)
    train(tiny, tmp_path / "out", backbone, dataclasses.replace(ONE_STEP, method="bn"), "cpu", engine=engine)
    assert not read_bundle((tmp_path / "out").read_bytes(), backbone).norms.equal(backbone.norms)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
def test_training_on_a_gpu_learns_and_repeats(data, backbone, engine, tmp_path):
    for name in "ab":
        train(data, tmp_path / name, backbone, QUICK, "cuda")
    saved = (tmp_path / "a").read_bytes()
    assert evaluate(engine, read_bundle(saved, backbone), data).accuracy == 1
    assert saved == (tmp_path / "b").read_bytes()

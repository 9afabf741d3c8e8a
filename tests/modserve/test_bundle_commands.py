import csv
import hashlib
import io
import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image

from modserve.cli import main
from modulation.answers import answer
from modulation.bundle import read_bundle, write_bundle
from modulation.engines.base import Work
from modulation.engines.reference import ReferenceEngine
from modulation.engines.select import open_engine
from modulation.image import decode
from modulation.manifest import BackboneId, Preprocessing
from modulation.synthetic import random_bundle
from tests.training.drawings import draw_banner, draw_banners


@pytest.fixture(scope="module")
def bundle(backbone):
    return read_bundle(random_bundle(backbone, size=(32, 32), classes=3), backbone)


@pytest.fixture
def save(bundle, backbone, tmp_path):
    """Writes the bundle with changes to its manifest."""

    def save(name="bundle", **changes):
        path = tmp_path / f"{name}.safetensors"
        path.write_bytes(write_bundle(bundle.manifest.model_copy(update=changes), bundle.tensors(backbone)))
        return path

    return save


@pytest.fixture(scope="module")
def engines():
    return {}


@pytest.fixture
def run(capsys, backbone, backbone_file, engines, monkeypatch):
    """Returns a command's status, output and notes. Engines are slow to prove, so they are shared."""

    def shared_engine(_, *, device, precision):
        if precision not in engines:
            engines[precision] = open_engine(backbone, device="cpu", precision=precision)
        return engines[precision]

    def run(command, *arguments):
        monkeypatch.setattr("modulation.inference.open_engine", shared_engine)
        options = [] if command == "inspect" else ["--backbone", backbone_file]
        return main([command, *map(str, (*arguments, *options))]), *capsys.readouterr()

    return run


def expected(path, bundle, backbone):
    pixels = np.stack([decode(path.read_bytes(), bundle.manifest.preprocessing)])
    (output,) = ReferenceEngine(backbone).run([Work(bundle, "fp32", pixels)])
    return answer(output.logits[0], bundle.manifest, 3).predictions


def test_train_passes_its_options_on_and_describes_the_bundle(run, tmp_path, backbone):
    options = ["--rank", "full", "--image-size", 40, "--epochs", 1, "--seed", 7, "--flip", "--device", "cpu"]
    status, out, _ = run("train", draw_banners(tmp_path / "data", 1), "-o", tmp_path / "out", *options)
    bundle = read_bundle((tmp_path / "out").read_bytes(), backbone)
    assert (status, bundle.manifest.rank, bundle.manifest.preprocessing.width) == (0, None, 40)
    assert bundle.manifest.training.items() >= {"epochs": 1, "seed": 7, "flip": True}.items()
    assert bundle.digest in out


@pytest.mark.parametrize("option", [("--rank", "0"), ("--image-size", "16"), ("--epochs", "many")])
def test_train_refuses_an_option_out_of_range(option, capsys):
    with pytest.raises(SystemExit):
        main(["train", "data", "-o", "out", *option])
    assert f"{option[0]}: '{option[1]}' is not a whole number from" in capsys.readouterr().err


def test_predict_answers_files_and_folders_in_order_as_the_reference_does(
    run, save, bundle, backbone, tmp_path
):
    folder = draw_banners(tmp_path / "images", 40)
    files = [folder / "right/007.png", *sorted(folder.glob("*/*"))]
    status, out, _ = run("predict", save(), files[0], folder, "--json", "--precision", "fp32")
    rows = [json.loads(line) for line in out.splitlines()]
    assert status == 0
    assert [row["path"] for row in rows] == list(map(str, files))
    for row, path in list(zip(rows, files, strict=True))[::16]:
        scores = {p["label"]: p["score"] for p in row["predictions"]}
        assert scores == pytest.approx(dict(expected(path, bundle, backbone)), abs=1e-4)


def test_predict_reports_bad_files_and_answers_the_others(run, save, tmp_path):
    draw_banner(tmp_path / "good.png", "left", 0)
    (tmp_path / "text.png").write_text("not an image")
    os.mkfifo(tmp_path / "pipe.png")
    files = [tmp_path / name for name in ("text.png", "missing.png", "pipe.png", "good.png")]
    status, out, notes = run("predict", save(), *files, "--top-k", 9)
    rows = list(csv.DictReader(io.StringIO(out)))
    assert status == 1
    assert [(bool(row["label_3"]), bool(row["error"])) for row in rows] == [(False, True)] * 3 + [
        (True, False)
    ]
    assert "missing.png: No such file" in notes


def test_csv_cells_stay_text_in_a_spreadsheet(run, save, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = os.fsdecode(b'=1+1,"\xe9".png')
    draw_banner(tmp_path / name, "left", 0)
    _, out, _ = run("predict", save(labels=("@SUM(A1)", " -2+3", "two\nlines")), name, "--top-k", 3)
    (row,) = csv.DictReader(io.StringIO(out))
    assert row["path"].startswith("'=1+1,\"")
    assert {row["label"], row["label_2"], row["label_3"]} == {"'@SUM(A1)", "' -2+3", "two\nlines"}


def test_eval_counts_test_images_and_takes_unknown_classes_for_mistakes(
    run, save, bundle, backbone, tmp_path
):
    draw_banners(tmp_path / "data/train", 1)
    draw_banner(image := tmp_path / "image.png", "left", 0)
    (best, _), (second, _), _ = expected(image, bundle, backbone)
    for index, label in enumerate([best, best, second, "stranger"]):
        (folder := tmp_path / "data/test" / label).mkdir(parents=True, exist_ok=True)
        shutil.copy(image, folder / f"{index}.png")
    (folder / "broken.png").touch()
    _, out, notes = run("eval", save(), tmp_path / "data", "--json", "--precision", "fp32")
    result = json.loads(out)
    assert (result["accuracy"], result["images"], result["unreadable"]) == (0.5, 4, 1)
    assert result["interval"] == pytest.approx([0.15, 0.85], abs=0.001)
    assert "no label stranger" in notes
    assert "broken.png" in notes
    assert "accuracy 50.00%" in run("eval", save(), tmp_path / "data", "--precision", "fp32")[1]


def test_predict_gives_a_row_for_each_label_that_passes_its_threshold(run, save, tmp_path):
    draw_banner(image := tmp_path / "image.png", "left", 0)
    for thresholds, labels in (((0, 1, 0), ["a;b", "c"]), ((1, 1, 1), [])):
        path = save(labels=("a;b", "b", "c"), task="multi-label", thresholds=thresholds)
        rows = list(csv.DictReader(io.StringIO(run("predict", path, image, "--top-k", 3)[1])))
        assert sorted(row["label"] for row in rows) == (labels or [""])
        assert {tuple(row) for row in rows} == {("path", "label", "score", "uncertain", "error")}
        answer = json.loads(run("predict", path, image, "--json")[1])
        assert (answer["task"], sorted(p["label"] for p in answer["predictions"])) == ("multi-label", labels)


def test_eval_and_predict_read_a_zip_a_csv_and_cocos_json_as_they_do_folders(run, save, tmp_path):
    folder, path = draw_banners(tmp_path / "data", 3), save(labels=("left", "right", "top"))
    images = [(str(file.relative_to(tmp_path)), file.parent.name) for file in sorted(folder.glob("*/*"))]
    (table := tmp_path / "list.csv").write_text("\n".join(map(";".join, [("path", "label"), *images])))
    coco = {
        "images": [{"id": i, "file_name": name} for i, (name, _) in enumerate(images)],
        "annotations": [{"image_id": i, "category_id": i // 3} for i in range(6)],
        "categories": [{"id": 0, "name": "left"}, {"id": 1, "name": "right"}],
    }
    (listing := tmp_path / "list.json").write_text(json.dumps(coco))
    seen = []
    for data in (folder, shutil.make_archive(tmp_path / "zipped", "zip", folder), table, listing):
        result = json.loads(run("eval", path, data, "--json", "--precision", "fp32")[1])
        rows = csv.DictReader(io.StringIO(run("predict", path, data, "--precision", "fp32")[1]))
        seen.append((result["classes"], [(row["label"], row["score"]) for row in rows]))
    assert len(seen[0][1]) == 6
    assert seen == seen[:1] * 4


def test_eval_of_a_multi_label_bundle_counts_images_with_no_label(run, save, tmp_path):
    draw_banners(tmp_path, 2)
    rows = "path,labels", "left/000.png,a;c", "left/001.png,a", "right/000.png,", "right/001.png,b"
    (table := tmp_path / "list.csv").write_text("\n".join(rows))
    path = save(labels=("a", "b", "c"), task="multi-label", thresholds=(0, 1, 0))
    result = json.loads(run("eval", path, table, "--json")[1])
    assert (result["images"], result["accuracy"], result["micro_f1"]) == (4, 0.25, 0.5)
    assert result["classes"]["a"] == {"images": 2, "answers": 4, "correct": 2}


def test_eval_compares_with_a_bundle_of_other_labels_and_size_and_reports_it(run, save, tmp_path):
    data, report = draw_banners(tmp_path / "data", 2), tmp_path / "report.html"
    old = save("old", labels=("top", "left", "low"), preprocessing=Preprocessing(height=40, width=48))
    new = save(labels=("left", "right", "top"))
    status, out, notes = run("eval", new, data, "--against", old, "--report", report, "--json")
    against = json.loads(out)["against"]
    assert (status, against["added"], against["removed"]) == (0, ["right"], ["low"])
    assert against["old"] == json.loads(run("eval", old, data, "--json")[1])
    assert "the old bundle has no label right" in notes
    assert "Against the old bundle" in report.read_text()
    assert "0 fixed and 0 broken: the same" in run("eval", new, data, "--against", new)[1]


def test_eval_asks_for_the_old_bundles_backbone_if_it_is_another(run, save, tmp_path):
    old = save("old", backbone=BackboneId(name="mine", digest="0" * 64))
    status, _, notes = run("eval", save(), tmp_path, "--against", old)
    assert status == 1
    assert "give it with --against-backbone" in notes


def test_eval_blames_the_old_bundle_for_its_own_overflow(run, save, bundle, backbone, tmp_path):
    tensors = bundle.tensors(backbone)
    huge = {k: x * 1e30 for k, x in tensors.items() if k.startswith("norm.") and k.endswith(".weight")}
    (old := tmp_path / "old.safetensors").write_bytes(write_bundle(bundle.manifest, tensors | huge))
    (folder := tmp_path / "data" / bundle.manifest.labels[0]).mkdir(parents=True)
    Image.new("RGB", (32, 32), "red").save(folder / "a.png")
    status, _, notes = run("eval", save(), folder.parent, "--against", old)
    assert status == 1
    assert f"--against {old}: " in notes


@pytest.mark.parametrize("name", ["bundle.safetensors", "missing/report.html"])
def test_a_report_that_cannot_be_written_is_refused_before_any_work(run, save, tmp_path, name):
    status, _, notes = run("eval", save(), tmp_path / "no data", "--report", tmp_path / name)
    assert status == 1
    assert name in notes


def test_eval_refuses_data_of_other_classes(run, save, tmp_path):
    status, _, notes = run("eval", save(), draw_banners(tmp_path / "data", 1))
    assert status == 1
    assert "name the class folders as in training" in notes


def test_a_bundle_cannot_send_predict_to_a_file_or_repository(save, backbone, backbone_file, capsys):
    for name in (str(backbone_file), "hf-hub:someone/resnet18", "resnet18.safetensors"):
        path = save(backbone=BackboneId(name=name, digest=backbone.id.digest))
        assert main(["predict", str(path), __file__]) == 1
        assert "give it with --backbone" in capsys.readouterr().err


def test_inspect_needs_no_backbone(run, save):
    path = save(backbone=BackboneId(name="nowhere", digest="0" * 64), labels=("a", "b", "\x1b[2J"))
    summary = json.loads(run("inspect", path, "--json")[1])
    assert summary["digest"] == hashlib.sha256(path.read_bytes()).hexdigest()
    assert summary["parameters"]["head"] == 3 * 513
    text = run("inspect", path)[1]
    assert r"3: a, b, \x1b[2J" in text
    assert "not earned: no evidence" in text


def test_inspect_names_a_truncated_bundle(run, save):
    path = save()
    path.write_bytes(path.read_bytes()[:-10])
    status, _, notes = run("inspect", path)
    assert status == 1
    assert "truncated" in notes

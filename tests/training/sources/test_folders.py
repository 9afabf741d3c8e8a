import subprocess
import sys

import pytest

from tests.training.sources.trees import named, touch, trained_on
from training.errors import DataError
from training.sources import evaluation_samples, image_files, named_files, training_files, training_splits


def test_class_folders_may_be_untidy(tmp_path, capsys):
    touch(tmp_path, "cat/A.JPG", "cat/june/b.Png", "cat/._A.JPG", "cat/Thumbs.db", "猫/c.heic", "README.md")
    touch(tmp_path, ".ipynb_checkpoints/d.png", "__MACOSX/cat/e.png", "cafe\u0301/f.webp", "caf\u00e9/g.png")
    splits = training_splits(tmp_path)
    assert named(splits.train) == [
        ("caf\u00e9", "f.webp"),
        ("caf\u00e9", "g.png"),
        ("cat", "A.JPG"),
        ("cat", "b.Png"),
        ("猫", "c.heic"),
    ]
    assert (splits.val, splits.multi_label) == (None, False)
    assert "Thumbs.db" in capsys.readouterr().err


def test_empty_classes_and_loose_images_are_reported_by_name(tmp_path, capsys):
    assert trained_on(touch(tmp_path, "cat/a.png", "unicorn/notes.txt", "loose.png")) == [("cat", "a.png")]
    notes = capsys.readouterr().err
    assert "the class unicorn" in notes
    assert "loose.png" in notes


@pytest.mark.parametrize("wrapper", ["", "birds/"])
@pytest.mark.parametrize("val", ["val", "valid", "Validation"])
def test_training_leaves_test_alone_and_evaluation_prefers_it(tmp_path, val, wrapper):
    touch(tmp_path / wrapper, "train/cat/a.png", "train/preview.png", f"{val}/cat/b.png", "test/cat/c.png")
    splits = training_splits(tmp_path)
    assert (named(splits.train), named(splits.val)) == ([("cat", "a.png")], [("cat", "b.png")])
    assert named(evaluation_samples(tmp_path)[1]) == [("cat", "c.png")]
    assert {file.name for file in training_files(tmp_path)} == {"a.png", "preview.png", "b.png"}
    assert len(image_files(tmp_path)) == 4


@pytest.mark.parametrize("wrapper", ["", "birds/"])
@pytest.mark.parametrize(
    ("train", "test"),
    [("training_set", "test_set"), ("TrainData", "TestData"), ("seg_train/seg_train", "seg_test/seg_test")],
)
def test_splits_with_longer_names_are_not_taken_for_classes(tmp_path, wrapper, train, test):
    touch(tmp_path / wrapper, f"{train}/cat/a.png", f"{train}/dog/b.png", f"{test}/cat/c.png")
    assert trained_on(tmp_path) == [("cat", "a.png"), ("dog", "b.png")]
    assert named(evaluation_samples(tmp_path)[1]) == [("cat", "c.png")]


@pytest.mark.parametrize(
    ("train", "test", "listing"),
    [
        ("train_images", "test_images", "train.csv"),
        ("train/train", "test/test", "trainLabels.csv"),
        ("train", "test", "annotations/train.csv"),
        ("train2017", "test2017", "annotations/train2017.csv"),
    ],
)
def test_splits_of_loose_images_get_their_labels_from_the_file_beside_them(tmp_path, train, test, listing):
    touch(tmp_path, f"{train}/1.png", f"{test}/1.png", listing)
    (tmp_path / listing).write_text("path,label\n1.png,cat")
    (sample,) = training_splits(tmp_path).train
    assert (sample.path.resolve(), sample.labels) == (tmp_path.resolve() / train / "1.png", ("cat",))


@pytest.mark.parametrize("classes", [("invalid", "valid"), ("bullet_train", "test_tube")])
def test_classes_may_sound_like_splits(tmp_path, classes):
    touch(tmp_path, *(f"{label}/may/a.png" for label in classes))
    assert trained_on(tmp_path) == [(label, "a.png") for label in classes]


def test_a_file_of_labels_that_a_glob_caught_among_images_is_a_stray_file(tmp_path):
    paths = sorted(touch(tmp_path, "a.png", "answers.csv", "notes.json", "old.zip").iterdir())
    assert named_files(paths) == paths
    paths[1].write_text("path\na.png")
    assert named_files(paths[1:2]) == paths[:1]


def test_evaluation_passes_over_a_test_split_with_no_labels(tmp_path):
    touch(tmp_path, "train/cat/a.png", "val/cat/b.png", "test/c.png")
    assert named(evaluation_samples(tmp_path)[1]) == [("cat", "b.png")]


def test_a_class_may_be_called_train(tmp_path):
    touch(tmp_path / "a", "bus/a.png", "train/b.png", "train/steam/c.png")
    assert trained_on(tmp_path / "a") == [("bus", "a.png"), ("train", "b.png"), ("train", "c.png")]
    touch(tmp_path / "b", "match/may/a.png", "training/june/b.png")
    assert trained_on(tmp_path / "b") == [("match", "a.png"), ("training", "b.png")]


@pytest.mark.parametrize("read", [training_splits, evaluation_samples])
@pytest.mark.parametrize(
    ("split", "other"),
    [
        ("training", "eval/cat"),
        ("Training", "dev/cat"),
        ("training", "unlabelled"),
        ("testing", "learning/cat"),
        ("train_set", "dev_set/cat"),
    ],
)
def test_a_split_beside_one_of_an_unknown_name_is_not_read_as_a_class(tmp_path, read, split, other):
    touch(tmp_path, f"{split}/cat/a.png", f"{split}/dog/b.png", f"{other}/c.png")
    with pytest.raises(DataError, match=f"{split} could be a split or a class.*call them train, val"):
        read(tmp_path)
    assert len(training_files(tmp_path)) == 3  # unlabelled images have no classes to mistake


@pytest.mark.parametrize("classes", [("bullet_train", "bus"), ("a", "b", "c", "d", "training")])
def test_a_longer_name_or_many_neighbours_show_a_folder_of_folders_to_be_a_class(tmp_path, classes):
    touch(tmp_path, *(f"{label}/{month}/a.png" for label in classes for month in ("may", "june")))
    assert {label for label, _ in trained_on(tmp_path)} == set(classes)


def test_a_lone_class_keeps_its_label_however_its_images_are_nested(tmp_path):
    touch(tmp_path, "cat/june/a.png", "cat/july/b.png")
    assert named(evaluation_samples(tmp_path)[1]) == [("cat", "b.png"), ("cat", "a.png")]


def test_class_folders_outrank_a_csv_beside_them_and_say_so(tmp_path, capsys):
    touch(tmp_path, "cat/a.png", "dog/b.png")
    (tmp_path / "answers.csv").write_text("path,label\ncat/a.png,dog\ndog/b.png,cat\n")
    assert trained_on(tmp_path) == [("cat", "a.png"), ("dog", "b.png")]
    assert "answers.csv" in capsys.readouterr().err


def test_links_are_followed_but_not_in_circles(tmp_path):
    touch(tmp_path, "data/cat/a.png", "elsewhere/b.png")
    (tmp_path / "data/cat/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/cat/again").symlink_to(tmp_path / "data/cat")
    assert trained_on(tmp_path / "data") == [("cat", "a.png"), ("cat", "b.png")]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ((), "does not exist"),
        (("a.png",), "no class folders"),
        (("train/a.png", "test/b.png"), "no class folders"),
        (("test/cat/a.png",), "no train split"),
        (("train/cat/a.png", "val/cat/b.png", "valid/cat/c.png"), "the same split"),
        (("a.png", "old.csv", "new.csv"), "could hold the labels"),
    ],
)
def test_a_layout_that_cannot_be_trained_on_is_refused_with_the_cause(tmp_path, files, cause):
    with pytest.raises(DataError, match=cause):
        training_splits(touch(tmp_path / "data", *files))


def test_a_workbook_is_refused_with_the_cure(tmp_path):
    with pytest.raises(DataError, match="save the sheet as CSV"):
        training_splits(touch(tmp_path, "labels.xlsx") / "labels.xlsx")


def test_finding_samples_needs_no_torch():
    code = "import sys, training.sources, training.files; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)

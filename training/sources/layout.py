"""What DATA is, and which of its images are for training, validation and testing."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from training.archive import File, Member, open_place
from training.console import note
from training.errors import DataError
from training.sources.folders import (
    children,
    class_samples,
    folder_roles,
    has_images,
    images_under,
    refuse_doubtful_split,
    split_folders,
    subfolders,
)
from training.sources.listings import is_listing, listed_samples, read_listing
from training.sources.samples import ROLES, Negative, Role, Row, Sample, is_image_name, split_name


class Splits(NamedTuple):
    name: str
    train: list[Sample]
    val: list[Sample] | None  # None if the data set has no split of its own
    multi_label: bool


class _Part(NamedTuple):
    """A split that has not been read yet, so that training never opens `test`."""

    name: str
    read: Callable[[], list[Sample]]


def training_splits(data: Path, multi_label: bool = False) -> Splits:
    """The data is multi-label if an image has several labels or only noes, or if the caller says so."""
    parts = _parts(_open(data), with_siblings=True)
    if "train" not in parts:
        raise DataError(f"{data} has {' and '.join(parts)} but no train split; add one")
    train, val = parts["train"].read(), parts["val"].read() if "val" in parts else None
    if several := next((sample for sample in train + (val or []) if _is_multi_label(sample)), None):
        shown = ", ".join(several.labels) or "none of the labels"
        note(f"this is multi-label data: {several.path} shows {shown}")
    if not (multi_label or several):
        return Splits(str(data), _labelled(train), val and _labelled(val), False)
    if bare := [sample.path for sample in train + (val or []) if not sample.labels]:
        note(f"{len(bare)} image(s), such as {bare[0]}, have no label, and are taken to show none")
    return Splits(str(data), train, val, True)


def evaluation_samples(data: Path, multi_label: bool = False) -> tuple[str, list[Sample]]:
    """The name and the samples of the labelled split that a model has seen least of.

    An image with no label is a sample only of multi-label data.
    """
    parts = _parts(_open(data), with_siblings=False)
    for part in (parts[role] for role in ("test", "val", "train") if role in parts):
        samples = part.read()
        if any(sample.labels for sample in samples):
            several = multi_label or any(map(_is_multi_label, samples))
            return part.name, samples if several else _labelled(samples)
        note(f"ignored {part.name}: it has no labels")
    raise DataError(f"{data} gives no image a label; add the labels, or use `modserve predict`")


def image_files(path: Path) -> list[File]:
    """The images in a folder or zip, or those that a CSV or JSON names. Any other file is itself."""
    return _files(open_place(path), with_test=True)


def named_files(paths: Sequence[Path]) -> list[File]:
    """`image_files` of each. Among images, as `photos/*` gives them, a CSV or a zip is only a stray file."""
    loose = any(is_image_name(path.name) for path in paths)
    return [file for path in paths for file in ([path] if loose and path.is_file() else image_files(path))]


def training_files(data: Path) -> list[File]:
    """As `image_files`, but without a test split."""
    return _files(_open(data, "give a folder or a zip of images"), with_test=False)


def _files(place: File, with_test: bool) -> list[File]:
    if place.is_dir():
        splits = {} if with_test else split_folders(_unwrap(place))
        folders = [folder for role, folder in splits.items() if role != "test"] if splits else [place]
        return [image for folder in folders for image in images_under(folder)]
    if not is_listing(place):
        return [place]
    parts = _listed_parts(place, split_name(place.name)[0], labelled=False)
    wanted = [part for role, part in parts.items() if with_test or role != "test" or len(parts) == 1]
    return [sample.path for part in wanted for sample in part.read()]


def _open(data: Path, cure: str = "give a folder that holds a folder of images for each class") -> File:
    place = open_place(data)
    if not (place.is_dir() or (place.exists() and is_listing(place))):
        cause = "is not a folder, a zip, a CSV or COCO's JSON" if place.exists() else "does not exist"
        cures = {
            ".xlsx": "save the sheet as CSV",
            ".tar": "unpack it",
            ".gz": "unpack it",
            ".7z": "unpack it",
        }
        raise DataError(f"{data} {cause}; {cures.get(data.suffix.lower(), cure)}")
    return place


def _parts(place: File, with_siblings: bool) -> dict[Role, _Part]:
    """Data that is not split is all `train`."""
    if not place.is_dir():
        role, rest = split_name(place.name)
        if with_siblings and role == "train":
            siblings = [file for file in _listings_in(place.parent) if split_name(file.name)[1] == rest]
            return _parts_of_files([place, *(f for f in siblings if split_name(f.name)[0] == "val")])
        return _listed_parts(place, role)
    place = _unwrap(place)
    splits = split_folders(place)
    if splits:
        has_classes = any(_holds_classes(folder) or _listings_in(folder) for folder in splits.values())
    else:
        has_classes = _holds_classes(place)
    if not has_classes and (files := _listings_of(place)):
        return _parts_of_files(files)
    for file in _listings_in(place):
        note(f"ignored {file}: the folders are the labels, unless you give that file as DATA")
    if not splits:
        refuse_doubtful_split(place)
        return {"train": _Part(str(place), partial(class_samples, place))}
    return {
        role: _Part(str(folder), partial(_split_samples, folder, role)) for role, folder in splits.items()
    }


def _split_samples(folder: File, role: Role) -> list[Sample]:
    """A split's folder holds class folders, or images beside one file of labels."""
    if len(files := _listings_in(folder)) == 1 and not _holds_classes(folder):
        return _file_samples(files[0], role)
    if role == "test" and not subfolders(folder):
        return [Sample(image, ()) for image in images_under(folder)]
    return class_samples(folder)


def _parts_of_files(files: list[File]) -> dict[Role, _Part]:
    """One file of labels, or one for each split."""
    roles = [split_name(file.name)[0] for file in files]
    named = [(role, file) for role, file in zip(roles, files, strict=True) if role]
    if roles == [None] or list(filter(None, roles)) == ["train"]:
        role, file = named[0] if named else (None, files[0])
        note(f"the labels are in {file}")
        return _listed_parts(file, role)
    if len(dict(named)) < len(named) or (None in roles and "train" not in roles):
        raise DataError(f"both {files[0]} and {files[1]} could hold the labels; give the right one as DATA")
    note(f"the labels are in {' and '.join(str(file) for _, file in named)}")
    return {role: _Part(str(file), partial(_file_samples, file, role)) for role, file in named}


def _file_samples(file: File, role: Role) -> list[Sample]:
    parts = _listed_parts(file, role)
    if len(parts) > 1:
        raise DataError(f"{file} is one split by its name, and several by its column; drop one of the two")
    return next(iter(parts.values())).read()


def _listed_parts(file: File, named: Role | None, labelled: bool = True) -> dict[Role, _Part]:
    """The splits in a file of labels. `named` is the role that its name gives it."""
    rows, classes = read_listing(file, labelled)
    if not any(row.role for row in rows):
        if named in (None, "train"):
            _note_unused(file, classes, rows)
        return {"train": _Part(str(file), partial(listed_samples, file, rows, named))}
    by_role: dict[Role, list[Row]] = defaultdict(list)
    for row in rows:
        if not row.role and is_image_name(row.path):
            raise DataError(f"{file}, {row.where} has no split; write train, val or test")
        by_role[row.role or "train"].append(row)
    _note_unused(file, classes, rows)
    return {
        role: _Part(f"{file} ({role})", partial(listed_samples, file, found, role))
        for role, found in by_role.items()
    }


def _note_unused(file: File, classes: Sequence[str], rows: Sequence[Row]) -> None:
    for label in sorted(set(classes).difference(*(row.labels for row in rows))):
        note(f"skipped the class {label}: {file} gives it no images")


def _is_multi_label(sample: Sample) -> bool:
    return len(sample.labels) > 1 or isinstance(sample, Negative)


def _labelled(samples: list[Sample]) -> list[Sample]:
    for sample in samples:
        if not sample.labels:
            note(f"skipped {sample.path}: it has no label")
    return [sample for sample in samples if sample.labels]


def _unwrap(folder: File) -> File:
    """Step into a lone folder that only wraps the data set, as zipping or unzipping a folder makes one."""
    while len(inside := subfolders(folder)) == 1 and inside[0].name.lower() not in ROLES:
        below = subfolders(inside[0])
        # On disk, a lone folder of folders may be one class with its images by month.
        wraps = isinstance(folder, Member) or inside[0].name == folder.resolve().name
        if _listings_in(folder) or not (_listings_in(inside[0]) or (wraps and below) or folder_roles(below)):
            break
        folder = inside[0]
    return folder


def _holds_classes(folder: File) -> bool:
    """Whether its folders are the labels. One alone, such as `images`, yields to a file of labels."""
    filled = list(islice(filter(has_images, subfolders(folder)), 2))
    return len(filled) > 1 or (bool(filled) and not _listings_of(folder))


def _listings_of(folder: File) -> list[File]:
    """The files that may label the images in `folder`."""
    annotations = [child for child in subfolders(folder) if child.name.lower() == "annotations"]
    return [file for place in (folder, *annotations) for file in _listings_in(place)]


def _listings_in(folder: File) -> list[File]:
    return [child for child in children(folder) if is_listing(child)]

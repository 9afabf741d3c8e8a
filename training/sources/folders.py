"""Class folders, on disk or in a zip."""

from collections.abc import Iterator
from itertools import islice

from training.archive import File
from training.console import note
from training.errors import DataError
from training.sources.samples import ROLES, Role, Sample, composed, is_image_name, split_name

# What operating systems and file servers leave behind, besides hidden files.
LITTER = frozenset({"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"})
MOST_SPLITS = 4  # more folders than this, side by side, are classes


def class_samples(folder: File) -> list[Sample]:
    """Each folder in `folder` is a class. Whatever is left out is noted by name."""
    samples, loose = [], []
    for child in children(folder):
        if child.is_dir():
            labels = (composed(child.name),)
            found = [Sample(path, labels) for path in images_under(child)]
            if not found:
                note(f"skipped the class {labels[0]}: {child} has no images")
            samples += found
        elif is_image_name(child.name):
            loose.append(child)
    if not samples:
        raise DataError(
            f"{folder} has no class folders with images; make one folder for each class, "
            "or give a CSV of paths and labels"
        )
    for image in loose:
        note(f"skipped {image}: it is in no class folder")
    return samples


def images_under(folder: File) -> list[File]:
    """The images at any depth, in order of name. Other files are noted and left out."""
    images: list[File] = []
    strays: list[File] = []
    for path in walk(folder):
        (images if is_image_name(path.name) else strays).append(path)
    if strays:
        more = f" and {len(strays) - 1} more" if len(strays) > 1 else ""
        note(f"ignored {strays[0]}{more}: not named as an image")
    return images


def split_folders(data: File) -> dict[Role, File]:
    """The split folders by role; none if `data` holds class folders, of which one may well be `train`."""
    folders = subfolders(data)
    named = folder_roles(folders)
    others = [folder for folder in folders if folder not in named]
    names = {folder.name.lower() for folder in folders}
    if len(named) == 1 and others and "train" not in names and names & {"training", "testing", "invalid"}:
        return {}  # `training` beside `match` is a class, and so is `valid` beside `invalid`

    def holds_classes(folder: File) -> bool:
        return bool(subfolders(folder)) and not (others and _has_loose_images(folder))

    if not (any(map(holds_classes, named)) or (len(named) > 1 and not any(map(has_images, others)))):
        return {}
    splits: dict[Role, File] = {}
    for folder, role in named.items():
        if (first := splits.setdefault(role, folder)) != folder:
            raise DataError(f"{first} and {folder} are the same split; merge them or rename one")
    for folder in filter(has_images, others):
        note(f"ignored {folder}: it is not train, val or test")
    # Unzipping a split makes train/train.
    return {role: f / f.name if subfolders(f) == [f / f.name] else f for role, f in splits.items()}


def refuse_doubtful_split(data: File) -> None:
    """Read as classes, `training/cat` and `eval/cat` would train a model that tells the splits apart."""
    folders = list(islice(filter(has_images, subfolders(data)), MOST_SPLITS + 1))
    for folder in folders if len(folders) <= MOST_SPLITS else ():
        role, rest = split_name(folder.name)
        if role not in ("train", "test") or len(subfolders(folder)) < 2 or _has_loose_images(folder):
            continue
        for other in folders:
            if other != folder and set(rest) <= set(split_name(other.name)[1]):
                raise DataError(
                    f"{folder} could be a split or a class, beside {other.name}; if they are splits, call "
                    "them train, val and test, and if classes, rename it or move its images up into it"
                )


def folder_roles(siblings: list[File]) -> dict[File, Role]:
    """Those named for a split. A longer name needs a partner: `train_set` and `test_set`, not `test_tube`."""
    named = {folder: split_name(folder.name) for folder in siblings}
    trained = {rest for role, rest in named.values() if role == "train"}
    paired = trained.intersection(rest for role, rest in named.values() if role in ("val", "test"))
    plain = {folder: ROLES[name] for folder in siblings if (name := folder.name.lower()) in ROLES}
    return plain or {folder: role for folder, (role, rest) in named.items() if role and rest in paired}


def has_images(folder: File) -> bool:
    return any(is_image_name(path.name) for path in walk(folder))


def _has_loose_images(folder: File) -> bool:
    return any(is_image_name(child.name) for child in children(folder))


def walk(folder: File, ancestors: frozenset[File] = frozenset()) -> Iterator[File]:
    """Follows links, except back to a folder that it is inside."""
    if (real := folder.resolve()) not in ancestors:
        for child in children(folder):
            yield from walk(child, ancestors | {real}) if child.is_dir() else (child,)


def subfolders(folder: File) -> list[File]:
    return [child for child in children(folder) if child.is_dir()]


def children(folder: File) -> list[File]:
    found: list[File] = [c for c in folder.iterdir() if not c.name.startswith(".") and c.name not in LITTER]
    return sorted(found, key=lambda child: (composed(child.name), child.name))

"""Data sets that the tests draw."""

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

EDGES = ("left", "right")
TINTS = ("green", "red", "green;red", "")


def draw_banner(path, edge, seed):
    """4:1 noise with a white bar in the outer sixteenth of one side, so the two classes are mirror images."""
    pixels = np.random.default_rng(seed).integers(0, 128, (16, 64, 3), np.uint8)
    pixels[:, slice(4) if edge == "left" else slice(-4, None)] = 255
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, "PNG")


def draw_banners(folder, count, seed=0):
    """`count` images of each class, in class folders."""
    for side, edge in enumerate(EDGES):
        for index in range(count):
            draw_banner(folder / edge / f"{index:03}.png", edge, (seed, side, index))
    return folder


def draw_tinted(path, colours, seed):
    """Noise that is bright in each of red and green that `colours` names."""
    pixels = np.random.default_rng(seed).integers(0, 64, (32, 32, 3), np.uint8)
    pixels[..., ["red" in colours, "green" in colours, False]] += 160
    Image.fromarray(pixels).save(path, "PNG")


def draw_tinted_table(folder):
    """A table of 32 training and 16 validation images, each with none, one or both of two labels."""
    rows = [
        (f"{kind}{index}.png", kind, "train" if index < 8 else "val") for kind in TINTS for index in range(12)
    ]
    for seed, (name, kind, _) in enumerate(rows):
        draw_tinted(folder / name, kind, seed)
    (folder / "x.tsv").write_text("\n".join(map("\t".join, [("path", "labels", "split"), *rows])))
    return folder / "x.tsv"


def save_digits(folder, which):
    """That slice of each class of Alpaydin and Kaynak's digits, from scikit-learn, in class folders."""
    digits = load_digits()
    for digit in digits.target_names:
        (folder / str(digit)).mkdir(parents=True)
        for index, levels in enumerate(digits.images[digits.target == digit][which]):
            Image.fromarray((15 * levels).astype(np.uint8)).save(folder / str(digit) / f"{index}.png")

"""Train on scikit-learn's handwritten digits, push the bundle to a server, and classify over HTTP.

    modserve serve                  # in another terminal
    pip install scikit-learn
    python examples/digits.py

For a server elsewhere, set MODSERVE_URL and MODSERVE_KEY. The digits are the UCI set of E. Alpaydin and
C. Kaynak, as scikit-learn ships it.
"""

import shlex
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from modserve import Client
from modserve.cli import main as command_line

TRAIN, TEST = 1000, 100


def modserve(*arguments: object) -> None:
    words = list(map(str, arguments))
    print(f"\n$ modserve {shlex.join(words)}", flush=True)
    if status := command_line(words):
        sys.exit(status)


def save_digits(folder: Path) -> None:
    """One folder for each class, as your own images would lie."""
    digits = load_digits()
    for index in range(TRAIN + TEST):
        path = folder / ("train" if index < TRAIN else "test") / str(digits.target[index]) / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((digits.images[index] * 255 / 16).astype(np.uint8)).save(path)


def classify(files: list[Path]) -> None:
    print("\nFrom Python:")
    right = 0
    with Client() as client:
        for index, file in enumerate(files):
            best = client.classify("digits", file).predictions[0]
            right += best.label == file.parent.name
            if index % 20 == 0:
                print(f"{file.parent.name}/{file.name}: {best.label}, score {best.score:.2f}")
    print(f"{right} of {len(files)} unseen digits are right")


def main() -> None:
    modserve("domains", "list")  # fails now, and not after training, if there is no server
    with tempfile.TemporaryDirectory() as folder:
        data, bundle = Path(folder, "digits"), Path(folder, "digits.safetensors")
        save_digits(data)
        modserve("train", data, "-o", bundle, "--image-size", 32, "--epochs", 2)
        modserve("push", "digits", bundle)
        classify(sorted(data.glob("test/*/*.png")))


if __name__ == "__main__":
    main()

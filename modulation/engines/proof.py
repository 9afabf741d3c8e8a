"""The start-up check: a fast path is used only if it agrees with the reference on this machine."""

import logging
from collections.abc import Callable, Sequence

import numpy as np

from modulation.backbone import Backbone
from modulation.bundle import read_bundle
from modulation.engines.base import Output, Work
from modulation.engines.reference import ReferenceEngine
from modulation.manifest import Precision
from modulation.plan import Pair
from modulation.synthetic import random_bundle, random_pixels

logger = logging.getLogger(__name__)

Runner = Callable[[Sequence[Work]], list[Output]]

TOLERANCES: dict[Precision, float] = {"fp32": 1e-4, "fp16": 0.01, "bf16": 0.06, "int8": 0.2}
"""The largest `relative_error` that each precision may show on a random bundle."""


def relative_error(output: Output, expected: Output) -> float:
    """‖output - expected‖ / ‖expected‖ of the logits or the features, for the worst image. NaN stays NaN."""
    errors = [
        np.linalg.norm(a - b, axis=1) / np.linalg.norm(b, axis=1)
        for a, b in zip(output, expected, strict=True)
    ]
    return float(np.max(errors))


class Proof:
    """Two random domains, factorised and full, with the reference's answers for two images each.

    They have a rounding each, so the kernels of both are compiled before a request has to wait for them.
    """

    def __init__(self, backbone: Backbone, size: Pair = (64, 64)) -> None:
        bundles = (
            random_bundle(backbone, 0, classes=10, rank=8, rounding="fine"),
            random_bundle(backbone, 1, classes=37, rank=None, rounding="plain"),
        )
        self._batch = [
            Work(read_bundle(data, backbone), "fp32", random_pixels(2, *size, seed))
            for seed, data in enumerate(bundles)
        ]
        self._expected = ReferenceEngine(backbone).run(self._batch)
        self.digests = {work.bundle.digest for work in self._batch}

    def holds(self, name: str, precision: Precision, run: Runner, images: int = 2) -> bool:
        """Try a path on so many images of each domain, and log why if it may not be used."""
        rows = np.arange(images) % 2
        try:
            outputs = run([Work(work.bundle, precision, work.pixels[rows]) for work in self._batch])
            expected = [Output(logits[rows], features[rows]) for logits, features in self._expected]
            error = np.max([relative_error(*pair) for pair in zip(outputs, expected, strict=True)])
        except Exception as failure:  # private operators and compilers fail in ways that nobody lists
            cause = f"{type(failure).__name__}: {failure}"
        else:
            if error <= TOLERANCES[precision]:
                return True
            cause = f"it is off the reference by {error:.2g}"
        logger.warning("the %s %s path is not used: %s", name, precision, cause)
        return False

"""The schedules of the Modulation Adapters paper, from its appendix A.

It gives no batch sizes, and a weight decay for each data set, of which these have the commonest.
"""

from collections.abc import Mapping
from dataclasses import replace

from training.recipe import Recipe

_PLAIN = Recipe(
    rank=None,
    flip=True,
    one_rate=True,
    frozen=0.0,
    smoothing=0.0,
    dropout=0.0,
    balance=0.0,
    warp=0.0,
    zoom=0.0,
    light=0.0,
    colour=0.0,
    fit="crop",
)
_DECATHLON = replace(
    _PLAIN, optimiser="sgd", rate=0.1, weight_decay=0.0005, schedule="decathlon", epochs=140, batch_size=128
)

PRESETS: Mapping[str, Recipe] = {
    "decathlon": replace(_DECATHLON, image_size=64, margin=8),
    "decathlon-signs": replace(_DECATHLON, image_size=72, flip=False),  # GTSRB, Omniglot and SVHN
    "sketch": replace(
        _PLAIN,
        optimiser="adam",
        rate=0.001,
        weight_decay=0.001,
        schedule="sketch",
        epochs=60,
        start=0.15,
        image_size=224,
        margin=32,
    ),
}

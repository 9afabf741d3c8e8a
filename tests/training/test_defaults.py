import pytest
import torch

from tests.backbones import tiny_backbone
from tests.training.arrays import CPU, Arrays
from training.defaults import complete, image_size
from training.recipe import Recipe


@pytest.fixture(scope="module")
def tiny():
    return tiny_backbone("resnet")


def letters(kinds, each=16):
    """A stroke with a bar, anywhere on noise. The bar of `o` is on both sides, and that of `?` on either."""
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(64, (len(kinds), each, 32, 32, 3), generator=generator, dtype=torch.uint8)
    for kind, group in zip(kinds, images, strict=True):
        for image in group:
            top, left, coin = (int(torch.randint(n, (), generator=generator)) for n in (16, 13, 2))
            letter = image[top : top + 16, left : left + 20]
            letter[:, 8:12] = 255
            bars = {"b": slice(8, 20), "d": slice(12), "o": slice(20)}
            letter[12:, bars["bd"[coin] if kind == "?" else kind]] = 255
    return Arrays(images.flatten(0, 1), torch.arange(len(kinds)).repeat_interleave(each))


def flips(images, backbone, **given):
    return complete(Recipe(image_size=32, **given), images, backbone, CPU).flip


@pytest.mark.parametrize(
    ("sizes", "side"),
    [
        ([(32, 32)], 64),
        ([(105, 105)], 96),
        ([(160, 160)] * 2 + [(4000, 3000)], 160),
        ([(4000, 3000)], 224),
        ([], 224),
    ],
)
def test_the_size_follows_the_typical_image(sizes, side):
    assert image_size(sizes) == side


@pytest.mark.parametrize(
    ("images", "size", "epochs"), [(100_000, 224, 10), (3000, 64, 14), (900, 64, 20), (10, 64, 100)]
)
def test_sets_that_are_quick_to_pass_over_get_more_epochs(images, size, epochs):
    assert Recipe(image_size=size).epochs_for(images) == epochs


def test_a_run_of_a_few_steps_gets_no_wilder_head_than_the_shortest_default_one():
    assert (
        Recipe().head_rate_for(512, 2) == Recipe().head_rate_for(512, 100) > Recipe().head_rate_for(512, 1000)
    )


def test_classes_that_face_either_way_are_flipped(tiny):
    assert flips(letters("o?o?"), tiny)


@pytest.mark.parametrize("kinds", ["bd", "o?o?o?o?bd"])
def test_one_pair_of_mirrored_classes_stops_all_flips(tiny, kinds, capsys):
    assert not flips(letters(kinds, each=32 if len(kinds) > 2 else 16), tiny)
    assert "differ from their mirror images" in capsys.readouterr().err


def test_a_mirrored_label_among_several_stops_flips(tiny):
    images = letters("o?b")
    assert not flips(Arrays(images.images, torch.nn.functional.one_hot(images.targets).bool()), tiny)


def test_five_images_a_class_are_too_few_to_allow_flips_but_the_users_word_stands(tiny):
    assert not flips(letters("o?", each=5), tiny)
    assert flips(letters("bd"), tiny, flip=True)

import os
import subprocess
import sys

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from modulation.plan import Conv
from modulation.unfused import convolve
from training.winograd import Frozen, Multiplied, fast_convolve


@settings(max_examples=30)
@given(st.integers(1, 3), st.integers(32, 41), st.integers(1, 13), st.integers(1, 13), st.booleans())
@example(2, 33, 2, 2, True)
@example(2, 33, 1, 2, True)
@example(2, 33, 3, 6, True)
def test_the_output_and_both_gradients_equal_a_direct_convolutions(images, channels, height, width, last):
    conv = Conv("layer", ("x",), (35, channels, 3, 3), padding=(1, 1))
    generator = torch.Generator().manual_seed(0)
    x, g, dy = (
        torch.randn(shape, generator=generator)
        .to(memory_format=torch.channels_last if last else torch.contiguous_format)
        .requires_grad_()
        for shape in ((images, channels, height, width), conv.shape, (images, 35, height, width))
    )
    fast, direct = fast_convolve(conv, x, g), convolve(conv, x, g)
    assert fast.grad_fn.name() != direct.grad_fn.name()
    results = [(y, *torch.autograd.grad(y, (x, g), dy)) for y in (fast, direct)]
    for result, expected in zip(*results, strict=True):
        assert (result - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.025)])
@pytest.mark.parametrize(("channels", "side"), [(33, 2), (33, 6), (33, 7), (200, 6), (512, 4)])
def test_a_multiplier_that_is_applied_late_gives_the_same_output_and_gradients(
    channels, side, dtype, tolerance, monkeypatch
):
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    conv = Conv("layer", ("x",), (channels + 2, channels, 3, 3), padding=(1, 1))
    generator = torch.Generator().manual_seed(0)
    x, alpha, dy, f = (
        torch.randn(shape, generator=generator)
        for shape in ((2, channels, side, side), conv.shape[:2], (2, conv.width, side, side), conv.shape)
    )
    x.requires_grad_(), alpha.requires_grad_()
    outputs = (
        fast_convolve(conv, x.to(dtype), Multiplied(alpha, Frozen(f))),
        convolve(conv, x, f * alpha[..., None, None]),
    )
    assert outputs[0].dtype == dtype
    assert outputs[0].grad_fn.name() != outputs[1].grad_fn.name()
    results = [(y, *torch.autograd.grad(y.float(), (x, alpha), dy)) for y in outputs]
    for result, expected in zip(*results, strict=True):
        assert (result - expected).norm() < tolerance * expected.norm()


def test_other_convolutions_are_left_to_torch():
    conv = Conv("layer", ("x",), (32, 32, 3, 3), stride=(2, 2), padding=(1, 1))
    x, g = torch.randn(1, 32, 8, 8), torch.randn(conv.shape)
    assert torch.equal(fast_convolve(conv, x, g), convolve(conv, x, g))


def test_starting_the_kernels_leaves_torch_its_number_of_threads():
    code = (
        "import torch, training.tiles as tiles; torch.set_num_threads(1);"
        "tiles.use_torchs_threads(); assert torch.get_num_threads() == 1"
    )
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | {"NUMBA_NUM_THREADS": "3"})

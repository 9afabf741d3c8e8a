"""int8's weights: as fine as they can be without saturating on any processor."""

import dataclasses
import multiprocessing
import platform
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from modulation.backbone import Backbone
from modulation.engines.base import Work
from modulation.engines.cpu import kernels, onednn
from modulation.engines.cpu.engine import CpuEngine
from modulation.engines.cpu.int8 import Int8Path
from modulation.engines.cpu.slot import Slot
from modulation.engines.proof import relative_error
from modulation.engines.reference import ReferenceEngine
from modulation.manifest import Int8
from modulation.plan import Conv
from modulation.quantisation import STEM_LEVELS, shares_levels, weight_scales
from tests.backbones import tiny_backbone
from tests.modulation.contract import domain, work

on_x86 = pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="int8 needs x86")
filters = arrays(
    np.float32,
    st.tuples(st.integers(1, 3), st.integers(1, 6), st.integers(1, 7), st.integers(1, 7)),
    elements=st.integers(-1000, 1000).map(lambda x: x / 128),
)


def conv_of(shape, groups=1):
    return Conv("conv", ("before",), shape=shape, groups=groups)


def rounded(kernel, g, *options, gains=None):
    levels, scales = np.empty(g.shape, np.int8), np.empty(len(g), np.float32)
    kernel(g, *options, np.ones(len(g), np.float32) if gains is None else gains, scales, levels)
    return levels.astype(int), scales


@pytest.mark.parametrize(
    ("paired", "row", "step"), [(False, [16, -63, 38, 0], 2 / 63), (True, [25, -102, 61, 0], 2.5 / 127)]
)
def test_levels_span_each_channel_and_carry_the_sign_of_its_gain(paired, row, step):
    g = np.array([[0.5, -2, 1.2, 0], [0.5, -2, 1.2, 0], [0, 0, 0, 0]], np.float32)[:, :, None, None].copy()
    levels, scales = rounded(kernels.round_to_levels, g, paired, gains=np.array([3, -1, 1], np.float32))
    assert levels[:, :, 0, 0].tolist() == [row, [-level for level in row], [0] * 4]
    np.testing.assert_allclose(scales, [3 * step, step, 1e-30], rtol=1e-6)


@given(filters)
def test_neighbours_share_128_levels_at_the_step_that_training_expects(g):
    conv = conv_of(g.shape)
    levels, scales = rounded(kernels.round_to_levels, g, shares_levels(conv))
    peaks = np.abs(levels).max((2, 3))
    assert (peaks[:, ::2] + peaks[:, 1::2] if shares_levels(conv) else 2 * peaks).max() <= 128
    np.testing.assert_allclose(levels, g / scales[:, None, None, None], atol=0.5001)
    np.testing.assert_allclose(scales, weight_scales(conv, torch.tensor(g)), rtol=1e-6, atol=1e-29)

    alpha, spread = np.ones(g.shape[:2], np.float32), np.empty_like(scales)
    kernels.spread_over_levels(
        alpha, np.abs(g).max((2, 3)), shares_levels(conv), np.ones_like(scales), spread
    )
    np.testing.assert_array_equal(spread, scales)


@given(filters)
def test_the_errors_of_a_stems_taps_cancel_within_64_levels(g):
    levels, scales = rounded(kernels.diffuse_to_levels, g)
    errors = levels - g / scales[:, None, None, None]
    assert np.abs(levels).max() <= STEM_LEVELS + 2 <= 64
    assert np.abs(errors.cumsum(2).cumsum(3)).max() < 0.501


def largest_errors(pair):
    """Of oneDNN's sums on white, for filters of several kinds whose input channels have these two levels."""
    errors = []
    for shape, groups in [((16, 64, 3, 3), 1), ((16, 10, 1, 1), 1), ((32, 4, 3, 3), 4), ((6, 2, 3, 3), 3)]:
        conv, (width, inputs, *kernel) = conv_of(shape, groups), shape
        # A large level moves from side to side, so that any other two channels would saturate together.
        row = torch.tensor([*pair, *pair[::-1]]).repeat(inputs)[:inputs]
        levels = row[:, None, None].expand(shape).char().contiguous()
        weights = onednn.pack(conv, levels, (8, 8)), torch.ones(width), torch.zeros(width, dtype=torch.long)
        white = torch.full((1, 8, 8, inputs * groups), 255, dtype=torch.uint8).permute(0, 3, 1, 2)
        sums = onednn.convolve_int8(conv, onednn.Levels(white), weights, torch.zeros(width), None, None)
        errors.append(float((sums.tensor - 255 * int(row.sum()) * np.prod(kernel)).abs().max()))
    return errors


@on_x86
@pytest.mark.parametrize("instructions", ["AVX2", "AVX512_CORE"])
def test_no_sum_saturates_without_vnni(instructions, monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", instructions)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        fitting, too_large = pool.map(largest_errors, [(127, 1), (127, 2)])
    assert fitting == [0] * 4
    assert too_large[0] > 0


@on_x86
@pytest.mark.parametrize("method", ["mad", "parallel"])
def test_a_bundle_is_rounded_as_it_was_for_its_evidence(method):
    assert Int8.model_validate_json('{"scales": {}}').rounding == "plain"
    backbone = tiny_backbone("resnet")
    # With no cache, each domain moves into the slot that the one before it left.
    engine = CpuEngine(backbone, [Int8Path(backbone)], 0)
    plain, fine = (work(backbone, 1, "int8", images=8, method=method, rounding=r) for r in ("plain", "fine"))
    first, finer, again = engine.run([plain, fine, plain])
    (exact,) = ReferenceEngine(backbone).run([plain])
    np.testing.assert_array_equal(first.logits, again.logits)
    assert relative_error(finer, exact) < relative_error(first, exact)


@on_x86
@pytest.mark.parametrize("method", ["mad", "parallel"])
def test_plain_rounding_puts_each_channels_largest_weight_on_level_63(method):
    backbone = tiny_backbone("resnet")
    path, bundle = Int8Path(backbone), domain(backbone, 1, method=method)
    slot = Slot(backbone, path.layout((64, 64)), path.bias_dtype)
    slot.allocate()
    slot.take_norms_and_head(bundle)
    for conv in backbone.plan.convs:
        parameters = bundle.layer_parameters(backbone)[conv.name]
        g = bundle.adapter.apply(conv, backbone.filters[conv.name], parameters)
        largest = (g / backbone.std[:, None, None] if conv.is_stem else g).abs().flatten(1).amax(1)
        path.prepare(conv, bundle.adapter, parameters, slot)
        expected = largest * slot.gains[conv.name].abs() / 63
        torch.testing.assert_close(slot.scales[conv.name], expected, rtol=1e-5, atol=0)


@on_x86
@pytest.mark.parametrize("rounding", ["plain", "fine"])
def test_the_stem_pads_with_the_mean_colour(rounding):
    """A lone stem of equal weights, on white, meets the largest sums that it can, with edges all round."""
    network = tiny_backbone("resnet").network
    network.layer1 = network.layer2 = network.layer3 = network.layer4 = torch.nn.Identity()
    network.num_features = 64
    network.conv1.weight.fill_(0.01)
    stem = Backbone("stem", network)
    bundle = domain(stem, 1, (32, 32), method="head")
    manifest = bundle.manifest.model_copy(update={"int8": Int8(scales={"conv1": 4 / 255}, rounding=rounding)})
    white = np.full((1, 32, 32, 3), 255, np.uint8)
    item = Work(dataclasses.replace(bundle, manifest=manifest), "int8", white)
    (output,) = CpuEngine(stem, [Int8Path(stem)], 0).run([item])
    assert relative_error(output, ReferenceEngine(stem).run([item])[0]) < 0.005

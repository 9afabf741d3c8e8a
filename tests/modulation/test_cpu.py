"""What is particular to the CPU engine: packing, the start-up check, and the choice of precision."""

import dataclasses
import platform

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from modulation.backbone import load_backbone
from modulation.engines.cpu import kernels, layouts, onednn
from modulation.engines.cpu.engine import CpuEngine
from modulation.engines.cpu.int8 import Int8Path
from modulation.engines.cpu.packing import Packing
from modulation.engines.cpu.paths import FusedPath, PlainPath
from modulation.engines.select import open_engine
from modulation.errors import BadBundleError, EngineError
from modulation.manifest import Evidence
from tests.backbones import random_backbone, tiny_backbone
from tests.modulation.contract import assert_matches_reference, domain, work


@pytest.fixture(scope="module")
def tiny():
    return tiny_backbone("resnet")


@pytest.fixture(scope="module")
def engine(tiny):
    return open_engine(tiny, device="cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
def test_any_packed_order_is_written_whole_and_rounded_as_torch_rounds(dtype):
    random, shape = np.random.default_rng(0), (5, 7, 3, 2)
    order = random.permutation(np.append(np.arange(210), [-1] * 23))
    f, alpha = (
        torch.tensor(random.normal(size=shape) * 9).float(),
        torch.tensor(random.normal(size=shape[:2])).float(),
    )
    packing, memory = Packing(order, shape, dtype), np.full((2, len(order) * dtype.itemsize), 0x55, np.uint8)
    g = f * alpha[:, :, None, None]
    weights = (g.round() if dtype == torch.int8 else g).to(dtype)

    packing.write(alpha.numpy(), packing.arrange(f), memory[0])
    packing.place(weights, memory[1])

    expected = torch.cat([weights.flatten(), torch.zeros(1, dtype=dtype)])[order]
    assert torch.equal(torch.from_numpy(memory).view(dtype), expected.expand(2, -1))


@given(*[st.tuples(st.integers(1, 4), st.integers(1, 4))] * 2, st.booleans(), st.integers(1, 40))
def test_levels_are_pooled_as_torch_pools_them(kernel, stride, padded, channels):
    x = np.random.default_rng(0).integers(0, 256, (2, 7, 9, channels), np.uint8)
    window = kernel, stride, tuple(side // 2 * padded for side in kernel)
    expected = functional.max_pool2d(torch.tensor(x).permute(0, 3, 1, 2).float(), *window).permute(0, 2, 3, 1)
    y = np.full(expected.shape, 255, np.uint8)
    kernels.max_pool_levels(x, *window, y)
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("family", ["resnet", "densenet"])
def test_channel_counts_that_onednn_pads_equal_the_reference(family):
    engine = open_engine(tiny_backbone(family), device="cpu", slot_bytes=0)
    for precision in engine.precisions:
        assert_matches_reference(engine, [work(engine.backbone, 1, precision, (33, 38), 2, rank=3)])


def test_the_float_steps_hold_in_bf16_on_any_processor():
    backbone = tiny_backbone("densenet")
    assert_matches_reference(
        CpuEngine(backbone, [PlainPath(backbone, "bf16")], 0), [work(backbone, 1, "bf16")]
    )


@pytest.mark.parametrize("name", ["resnet18", "resnet50", "densenet121"])
def test_the_fast_paths_prove_themselves_on_the_real_backbones(name):
    engine = open_engine(load_backbone(name), device="cpu")
    assert engine.name == f"cpu (oneDNN int8, {'oneDNN bf16, ' * onednn.has_bf16()}oneDNN fp32)"


def test_paths_that_fail_or_disagree_give_way_to_the_plain_one(tiny, monkeypatch, caplog):
    convolve = onednn.convolve
    monkeypatch.setattr(onednn, "convolve", lambda *arguments: convolve(*arguments) * 1.2)
    monkeypatch.delattr(onednn, "convolve_int8")
    assert open_engine(tiny, device="cpu").name == "cpu (plain fp32)"
    assert "oneDNN fp32 path is not used: it is off the reference" in caplog.text
    assert "oneDNN int8 path is not used: AttributeError" in caplog.text


def test_a_backbone_without_int8_is_served_in_floats_with_no_warning(caplog):
    assert "int8" not in open_engine(random_backbone("test_convnext"), device="cpu").precisions
    assert "int8" not in caplog.text


def test_another_processor_takes_the_plain_path(tiny, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    assert open_engine(tiny, device="cpu").name == "cpu (plain fp32)"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"device": "tpu"}, "no device"),
        ({"device": "cuda:99"}, "no cuda:99"),
        ({"device": "cpu", "precision": "fp16"}, "does not run fp16"),
    ],
)
def test_what_this_machine_cannot_run_is_refused(tiny, options, cause):
    with pytest.raises(EngineError, match=cause):
        open_engine(tiny, **options)


def test_auto_takes_int8_only_on_evidence_and_a_pin_is_never_made_coarser(engine):
    unproved = domain(engine.backbone, 0).manifest
    evidence = Evidence(views=200, fp32_accuracy=1, int8_accuracy=1, agreement=1, classes_harmed=0)
    earned = unproved.model_copy(update={"int8": unproved.int8.model_copy(update={"evidence": evidence})})
    fastest_float = engine.precisions[1]
    assert engine.precision(earned) == "int8"
    assert engine.precision(unproved) == fastest_float
    assert engine.precision(unproved, "int8") == "int8"
    assert engine.precision(unproved.model_copy(update={"int8": None}), "int8") == fastest_float
    assert engine.precision(earned, "fp16") == engine.precision(earned, "fp32") == "fp32"


@pytest.mark.parametrize("channels", [slice(None), slice(64, 192)], ids=["everywhere", "in one block"])
def test_finite_weights_with_non_finite_outputs_fail_the_check(engine, channels):
    bundle = domain(engine.backbone, 0)
    engine.check(bundle)
    norms = bundle.norms.clone()
    norms[0, channels] *= 1e30
    with pytest.raises(BadBundleError, match="non-finite outputs"):
        engine.check(dataclasses.replace(bundle, digest="other", norms=norms))


def test_a_hot_slot_is_never_reordered_whatever_the_threads_and_the_batch(backbone, capfd):
    engine = CpuEngine(backbone, [Int8Path(backbone), FusedPath(backbone, "fp32")], 1 << 30)
    batch = [work(backbone, 0, precision, images=n) for precision in engine.precisions for n in (1, 11)]
    for alone in (True, False):
        engine.run(batch, alone=alone)
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        for alone in (True, False):
            engine.run(batch, alone=alone)
    log = capfd.readouterr().out
    assert "exec,cpu,convolution" in log
    assert "exec,cpu,reorder" not in log


def test_new_domains_take_slots_allocated_ahead_and_keep_their_own_answers(tiny):
    engine = CpuEngine(tiny, [FusedPath(tiny, "fp32")], 1 << 30)
    batch = [work(tiny, seed, "fp32") for seed in range(6)]
    assert_matches_reference(engine, batch + batch)
    assert engine.caches()["slots"].entries == 6


@pytest.mark.parametrize("method", ["mad", "finetune"])
def test_past_the_budget_for_layouts_onednn_packs_the_same_filters(tiny, engine, monkeypatch, method):
    monkeypatch.setattr(layouts, "BUDGET_IN_BACKBONES", 0)
    frugal = CpuEngine(tiny, [Int8Path(tiny), FusedPath(tiny, "fp32")], 0)
    batch = [work(tiny, 0, precision, method=method) for precision in frugal.precisions]
    for output, expected in zip(frugal.run(batch, alone=False), engine.run(batch, alone=False), strict=True):
        np.testing.assert_array_equal(output.logits, expected.logits)

import pytest
import torch

from modulation.bundle import read_bundle, write_bundle
from modulation.engines.base import Work
from modulation.engines.select import open_engine
from modulation.synthetic import random_bundle, random_pixels
from training import int8
from training.measurement import with_scales
from training.network import Network
from training.rounding import balance_rounding

PIXELS = torch.from_numpy(random_pixels(16, 32, 32))


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def engine(backbone):
    return open_engine(backbone, device="cpu")


@pytest.fixture(scope="module")
def bundle(backbone):
    return read_bundle(random_bundle(backbone, size=(32, 32)), backbone)


@pytest.fixture
def network(backbone, bundle, _no_gradients):
    network = Network(backbone, bundle.adapter, 10, torch.device("cpu"), torch.Generator())
    network.load(bundle)
    return network


def served(engine, bundle, precision):
    if precision not in engine.precisions:
        pytest.skip(f"this processor has no {precision}")
    return torch.tensor(engine.run([Work(bundle, precision, PIXELS.numpy())])[0].logits)


def test_the_trained_network_is_the_served_one(network, engine, bundle):
    torch.testing.assert_close(
        network.logits(PIXELS, network.filters()), served(engine, bundle, "fp32"), atol=1e-4, rtol=1e-4
    )


def test_calibration_gives_up_outliers_for_finer_steps():
    values = torch.cat(
        [torch.rand(2_000_000, generator=torch.Generator().manual_seed(0)), torch.tensor([3.0])]
    )
    counts = values.bfloat16().view(torch.int16).bincount(minlength=int8.BINS)
    assert 255 * int8.best_scale(counts, 255) == pytest.approx(1, abs=0.02)


def test_balancing_brings_the_engines_int8_closer_to_an_fp32_that_hardly_moves(
    network, engine, bundle, backbone
):
    def outputs():
        manifest = with_scales(bundle.manifest, int8.calibrate(network, [PIXELS]))
        saved = read_bundle(write_bundle(manifest, network.tensors()), backbone)
        return served(engine, saved, "fp32"), served(engine, saved, "int8")

    fp32, rounded = outputs()
    balance_rounding(
        network, [torch.from_numpy(random_pixels(16, 32, 32, seed=1))], torch.Generator().manual_seed(0)
    )
    fp32_after, rounded_after = outputs()
    error = (rounded - fp32).norm()
    assert (rounded_after - fp32_after).norm() < 0.7 * error
    assert (fp32_after - fp32).norm() < 0.5 * error

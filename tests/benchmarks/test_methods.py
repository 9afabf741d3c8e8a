import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.methods import next_rates
from benchmarks.methods_runs import Bench, Run, Set
from tests.training.drawings import draw_banners, draw_tinted_table


def sweep(size, score):
    scores = {}
    while rates := next_rates(size, scores):
        scores |= {rate: score(rate) for rate in rates}
        assert len(scores) < 30
    return scores


@given(size=st.integers(32, 512), best=st.floats(1e-6, 0.1))
def test_the_sweep_brackets_the_best_rate_wherever_it_lies(size, best):
    scores = sweep(size, lambda rate: -abs(math.log(rate / best)))
    winner = max(scores, key=scores.get)
    assert winner / 2 < best < winner * 2
    assert {winner / 2, winner * 2} <= scores.keys()


def test_the_sweep_ends_where_scores_are_level():
    assert len(sweep(64, lambda rate: 1.0)) == 3


@pytest.fixture(scope="module")
def banners(tmp_path_factory):
    folder = tmp_path_factory.mktemp("banners")
    for seed, split in enumerate(("train", "val")):
        draw_banners(folder / split, 4, seed)
    return Set(folder, 64)


@pytest.mark.parametrize(("rate", "score"), [(0.0005, 1), (1e38, 0)])
def test_a_rate_scores_its_accuracy_or_nothing_if_it_diverges(banners, backbone_file, tmp_path, rate, score):
    bench = Bench(tmp_path, str(backbone_file), "cpu", epochs=8)
    assert bench.validate(Run(banners, "finetune", rate=rate)) == pytest.approx(score, abs=0.1)


def test_a_set_of_several_labels_is_scored_too(backbone_file, tmp_path):
    bench = Bench(tmp_path, str(backbone_file), "cpu", epochs=12)
    assert bench.validate(Run(Set(draw_tinted_table(tmp_path), 32), "bn")) > 0.9

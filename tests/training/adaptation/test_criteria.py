import dataclasses

import pytest
import torch

from tests.training.adaptation.clusters import EVEN, SKEWED, answering, clusters
from training.adaptation.criteria import Judge, Standing, measure_shift
from training.adaptation.selection import Candidate, Outcome
from training.adaptation.settings import Transfer


@pytest.mark.parametrize("counts", [EVEN, SKEWED])
def test_new_images_of_the_source_are_no_shift_in_any_mix(counts):
    for seed in range(10):
        source, target = clusters(EVEN, seed, mistakes=0.1)[0], clusters(counts, 100 + seed, mistakes=0.1)[0]
        assert not measure_shift(source, target).found


@pytest.mark.parametrize("counts", [EVEN, SKEWED])
@pytest.mark.parametrize("change", [{"offset": 4}, {"mistakes": 0.5}])
def test_moved_features_and_lost_confidence_are_each_a_shift(counts, change):
    assert measure_shift(clusters(EVEN)[0], clusters(counts, 1, **change)[0]).found


def test_coherence_is_agreement_between_neighbours_beyond_chance():
    # Two groups of four. One wrong answer spoils 6 of 24 pairs, and chance agrees in (3² + 5²) / 8² of them.
    features = torch.cat([torch.eye(2).repeat_interleave(4, 0), 0.3 * torch.eye(8)], 1)
    standing = Judge(features).standing(answering(features, torch.tensor([0, 0, 0, 1, 1, 1, 1, 1])))
    assert standing.coherence == pytest.approx((18 / 24 - 34 / 64) / (1 - 34 / 64))
    assert standing.classes == pytest.approx((8 / 3) ** (3 / 8) * (8 / 5) ** (5 / 8))


def test_repeated_frames_do_not_hide_a_collapse():
    seen, truth = clusters(SKEWED)
    split = torch.where(truth < 3, truth + 3 * (torch.arange(len(truth)) % 3), truth)
    frames = seen.features.repeat(5, 1)
    frames += 0.01 * torch.randn(frames.shape, generator=torch.Generator().manual_seed(0))
    bad, good = (Judge(frames).standing(answering(frames, x.repeat(5))) for x in (split, truth))
    assert bad.collapsed(good)


def test_splitting_merging_and_overflow_are_collapse_and_mending_is_not():
    seen, truth = clusters(SKEWED, mistakes=0.2)
    judge = Judge(seen.features)

    def collapsed(answers, sureness=4.0):
        return judge.standing(answering(seen.features, answers, sureness)).collapsed(judge.standing(seen))

    assert not collapsed(truth)
    assert collapsed(torch.where(truth < 3, truth + 3 * (torch.arange(len(truth)) % 3), truth))
    assert collapsed(truth % 2)
    assert collapsed(truth * 0)
    assert collapsed(truth, torch.nan)


@pytest.mark.parametrize(
    ("statistics", "transfer", "kept"),
    [(0.6, 0.8, "transfer"), (0.3, 0.8, "transfer"), (0.6, 0.2, "statistics"), (0.4, 0.2, "source")],
)
def test_a_collapse_keeps_the_safer_model_and_says_so(statistics, transfer, kept):
    coherences = {"source": 0.5, "statistics": statistics, "transfer": transfer}
    candidates = {kind: Candidate({}, {}, None, None, Standing(x, 10)) for kind, x in coherences.items()}
    outcome = Outcome(candidates, None, ({}, {}), (0, 0), [], Transfer())
    assert outcome.kept == kept
    assert ("collapsed" in outcome.verdict) == (kept != "transfer")
    careful = dataclasses.replace(outcome, settings=Transfer().for_another_mix())
    assert careful.kept == kept.replace("statistics", "source")

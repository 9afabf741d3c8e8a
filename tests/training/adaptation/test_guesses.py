import pytest
import torch
from torch.testing import assert_close

from tests.training.adaptation.clusters import CLASSES, EVEN, SKEWED, clusters
from training.adaptation.guesses import align, concentration, guess, is_another_mix

SHARES = torch.full((CLASSES,), 1 / CLASSES)


@pytest.mark.parametrize("counts", [EVEN, SKEWED, [100, 100] + [0] * 8])
def test_guesses_mend_mistakes_whatever_the_mix_of_classes(counts):
    seen, truth = clusters(counts, mistakes=0.2)
    guesses = guess(seen, SHARES)
    assert (seen.answers == truth).float().mean() < 0.87
    assert (guesses.argmax(1) == truth).float().mean() > 0.95
    assert_close(guesses.sum(1), torch.ones(len(truth)))


def test_a_mix_is_another_only_if_every_model_finds_it_so():
    even, skewed = (clusters(counts, mistakes=0.2)[0] for counts in (EVEN, SKEWED))
    assert is_another_mix(SHARES, skewed, skewed)
    assert not is_another_mix(SHARES, skewed, even)


def test_concentration_counts_the_pairs_that_share_a_class():
    # Of the 4 · 3 ordered pairs, 6 are both in the first class, and that has half of the source.
    assert concentration(torch.tensor([3.0, 1]), torch.tensor([0.5, 0.5])) == pytest.approx(6 / 12 / 0.5)
    assert concentration(torch.tensor([4.0, 0]), torch.tensor([0.25, 0.75])) == pytest.approx(4)


def test_alignment_reaches_the_shares_at_full_strength_and_changes_nothing_at_none():
    scores, shares = torch.tensor([[0.9, 0.1], [0.7, 0.3], [0.8, 0.2]]), torch.tensor([0.4, 0.6])
    assert_close(align(scores, shares, 1).mean(0), shares, atol=1e-4, rtol=0)
    assert_close(align(scores, shares, 0), scores)

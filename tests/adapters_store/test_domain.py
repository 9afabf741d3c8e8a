from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter

from adapters_store.domain import Canary, Domain, Version, label_break, now
from modulation.errors import ModserveError
from modulation.manifest import Preprocessing

numbers = st.integers(0, 6)
labels = st.lists(st.sampled_from("abcde"), unique=True)
IMPORTED = {"interpolation": "bicubic", "mean": (0.5,) * 3, "std": (0.25,) * 3}
DOMAIN = TypeAdapter(Domain)


@given(st.lists(st.tuples(st.integers(0, 5), numbers, numbers), max_size=60))
def test_no_sequence_of_changes_sends_traffic_to_a_missing_version_or_reuses_a_number(steps):
    domain, made = Domain("pets"), []
    for action, a, b in steps:
        with suppress(ModserveError):
            match action:
                case 0 | 1:
                    made.append(domain.last_version + 1)
                    size = Preprocessing(height=32, width=32, **(IMPORTED if b % 2 else {}))
                    domain = domain.with_version(Version(made[-1], "d", "l", 1, size, 2, "d", now(), "me"))
                case 2:
                    domain = domain.with_traffic(a or None, Canary(b, 50) if b else None)
                case 3:
                    domain = domain.rolled_back()
                case 4:
                    domain = domain.without_version(a)
                case 5 if a == 0:
                    domain = domain.tombstone()
        assert {*domain.serving, *domain.earlier} - {None} <= domain.versions.keys()
        assert domain.live not in domain.earlier
        assert domain.live is None or domain.live != domain.serving[1]
    assert made == list(range(1, len(made) + 1))
    assert DOMAIN.validate_json(DOMAIN.dump_json(domain)) == domain


def test_a_canary_alone_joins_whichever_version_is_live_by_then():
    domain, size = Domain("pets"), Preprocessing(height=32, width=32)
    for number in (1, 2, 3):
        domain = domain.with_version(Version(number, "d", "l", 1, size, 2, "d", now(), "me"))
    with pytest.raises(ModserveError, match="no live version"):
        domain.with_traffic(None, Canary(3, 10))
    domain = domain.with_traffic(1).with_traffic(2).rolled_back().with_traffic(None, Canary(3, 10))
    assert (domain.live, domain.canary) == (1, Canary(3, 10))


@given(labels, labels)
def test_labels_are_kept_exactly_when_the_old_are_a_subsequence_of_the_new(old, new):
    assert (label_break(old, new) is None) == ([label for label in new if label in old] == old)

"""Puts some cases of a test in the quick tier, or on every version of torch. See docs/testing.md."""

import collections

import pytest

_STRIDE = 5  # odd, so that a sample takes both sides of a pair of cases


def _sample(items):
    """The first case of each test, and every fifth after it."""
    cases = collections.defaultdict(list)
    for item in items:
        cases[item.parent, item.originalname].append(item)
    return [item for each in cases.values() for item in each[::_STRIDE]]


def mark_samples(items):
    on_cpu = [item for item in items if not any(map(item.get_closest_marker, ("pretrained", "gpu")))]
    for item in _sample(item for item in on_cpu if not item.get_closest_marker("slow")):
        item.add_marker(pytest.mark.quick)
    for item in _sample(item for item in on_cpu if item.get_closest_marker("internals_sample")):
        item.add_marker(pytest.mark.internals)


def sampled(cases, quick=(), internals=()):
    """The cases for `parametrize`, with those that `quick` and `internals` name marked so."""
    chosen = {"quick": quick, "internals": internals}
    if unknown := [case for case in (*quick, *internals) if case not in cases]:
        raise ValueError(f"{unknown} are not among the cases {list(cases)}")
    return [
        pytest.param(case, marks=[getattr(pytest.mark, mark) for mark, some in chosen.items() if case in some])
        for case in cases
    ]

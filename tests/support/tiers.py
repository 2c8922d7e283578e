"""Puts some cases of a test in the quick tier, or on every version of torch. See docs/testing.md."""

import os

import pytest

long = pytest.mark.skipif(not os.environ.get("FP8_LONG_TESTS"), reason="too long for CI: set FP8_LONG_TESTS=1")


def sampled(cases, quick=(), internals=()):
    """The cases for `parametrize`, with those that `quick` and `internals` name marked so."""
    chosen = {"quick": quick, "internals": internals}
    if unknown := [case for case in (*quick, *internals) if case not in cases]:
        raise ValueError(f"{unknown} are not among the cases {list(cases)}")
    return [
        pytest.param(case, marks=[getattr(pytest.mark, mark) for mark, some in chosen.items() if case in some])
        for case in cases
    ]

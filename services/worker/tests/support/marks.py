"""Keeps a few cases of a parametrised test among the quick tests."""

import pytest


def slow_except(cases, *quick):
    """Return the cases for `parametrize`, with all but the `quick` ones marked as slow."""
    assert all(case in cases for case in quick)
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]

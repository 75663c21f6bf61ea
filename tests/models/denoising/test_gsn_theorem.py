"""Theorem 1 on the counting chain of examples/gsn_theorem.py, whose limit is computed exactly."""

import importlib
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture
def theorem(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "examples")
    return importlib.import_module("gsn_theorem")


def distance(theorem, p, n, reach):
    limit = theorem.chain_limit(p, n, reach, np.random.default_rng(n))
    assert limit.sum() == pytest.approx(1)
    return theorem.total_variation(p, limit)


@pytest.mark.parametrize("n", [10**2, 10**4, 10**6])
def test_an_ergodic_chain_converges_to_the_data(theorem, n):
    # The limit is the sample's histogram. Its distance from p has a mean under √(10/n)/2, and by
    # McDiarmid's inequality exceeds that by 2/√n with probability under e⁻⁸.
    assert distance(theorem, theorem.CONNECTED, n, reach=2) < 3.6 / n**0.5


def test_a_chain_that_cannot_cross_a_gap_keeps_to_one_mode(theorem):
    assert distance(theorem, theorem.SEPARATED, 10**6, reach=2) > 0.39  # the lighter mode has 0.4
    assert distance(theorem, theorem.SEPARATED, 10**6, reach=3) < 3.6e-3

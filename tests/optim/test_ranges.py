import math
from collections import Counter

import numpy as np
import pytest

from minigrad.optim import Range
from minigrad.optim.tuning.ranges import Space

EVEN = (np.arange(600) + 0.5) / 600  # stands for a uniform draw, with no sampling error


def values(given, points=EVEN):
    return [Space({"a": given}).settings([u])["a"] for u in points]


def test_each_kind_of_range_spreads_evenly():
    np.testing.assert_allclose(values(Range(-1, 3)), 4 * EVEN - 1)
    decades = Counter(math.floor(math.log10(v)) for v in values(Range(1e-3, 1, log=True)))
    assert decades == {-3: 200, -2: 200, -1: 200}
    assert Counter(values(Range(-1, 1, integer=True))) == {-1: 200, 0: 200, 1: 200}
    assert Counter(values(["a", None, (1, 2)])) == {"a": 200, None: 200, (1, 2): 200}


def test_the_ends_are_exact_and_the_types_are_pythons():
    assert values(Range(3e-5, 0.7, log=True), [0, 1]) == [3e-5, 0.7]
    assert values(["a", "b"], [0, 1]) == ["a", "b"]
    assert {type(v) for v in values(Range(1, 99, log=True, integer=True))} == {int}
    assert {type(v) for v in values(Range(0, 1), [0, 0.5, 1])} == {float}


def test_a_grid_is_the_finest_that_fits_and_has_no_repeats():
    space = Space({"x": Range(1, 1000, log=True), "n": Range(1, 2, integer=True), "c": ["p", "q"]})
    found = [tuple(space.settings(point).values()) for point in space.grid(19)]
    assert found == [
        (pytest.approx(x), n, c) for x in (1, 10, 100, 1000) for n in (1, 2) for c in "pq"
    ]
    assert len(Space({"c": [1, 2, 3]}).grid(1_000_000)) == 3


def test_points_with_equal_settings_have_equal_features():
    space = Space({"n": Range(1, 3, integer=True), "c": ["p", "q", "r"]})
    features = space.features(np.array([[0.4, 0.1], [0.6, 0.2], [0.9, 0.9]]))
    np.testing.assert_allclose(features, [[0.5, 1, 0, 0], [0.5, 1, 0, 0], [5 / 6, 0, 0, 1]])


@pytest.mark.parametrize(
    "make",
    [
        lambda: Range(1, 1),
        lambda: Range(0, math.inf),
        lambda: Range(math.nan, 1),
        lambda: Range(0, 1, log=True),
        lambda: Range(0.5, 3, integer=True),
        lambda: Space({}),
        lambda: Space({"a": []}),
        lambda: Space({"a": (0, 1)}),  # a range or two choices? It would be a guess.
    ],
)
def test_bad_ranges_are_refused(make):
    with pytest.raises(ValueError, match=r"range|Range|empty"):
        make()

"""The steps that the shared table of models leaves out are replayed too, with the same numbers."""

import numpy as np
import pytest

from minigrad.models import DAE, GSN, Ladder, Tagger
from tests.models.test_replay import assert_close, steps  # noqa: F401

X = np.random.default_rng(0).random((8, 16))
HOLES = np.where(X < 0.2, np.nan, X)
SETTINGS = {"seed": 0, "dtype": np.float64}


@pytest.mark.parametrize(
    ("build", "data"),
    [
        (lambda: DAE(16, 4, **SETTINGS), [HOLES]),
        (lambda: GSN(16, [4, 3], output="gaussian", **SETTINGS), [50 * HOLES]),
        (
            lambda: Ladder([(1, 4, 4), ("conv", 2, 3, "same"), "pool", 2], **SETTINGS),
            [X, [0, 1] * 4],
        ),
        (lambda: Tagger([16, 4, 3], output="gaussian", n_iterations=1, **SETTINGS), [255 * X]),
    ],
)
def test_a_replayed_fit_is_the_plain_one(build, data, steps):  # noqa: F811
    plain = build().fit(*data, epochs=16, jit=False)
    assert_close(build().fit(*data, epochs=16), plain)
    assert steps[-1].replays >= 12, steps[-1].obstacle

"""Real values, holes, padding and a carried state do not keep a step from being replayed."""

import numpy as np
import pytest

from minigrad import models
from tests.models.sequence.test_series import HOLED, WALK
from tests.models.test_replay import assert_close, steps  # noqa: F401 (a fixture)

SERIES = [HOLED, HOLED[:3], HOLED[:11]]
TEXTS = [np.where(np.isnan(x[:, 0]), np.nan, x[:, 0] > 0) for x in SERIES]
WINDOWS = {"length": 8, "batch_size": 4}
CASES = {
    "nade": (models.BidirectionalNADE, (3, 4), "gaussian", [SERIES], WINDOWS),
    "gsn": (models.BidirectionalRNN, (2, 4), "categorical", [TEXTS], WINDOWS),
    "carry": (models.OneWayRNN, (3, 4), "gaussian", [SERIES], WINDOWS | {"carry": True}),
    "branches": (models.SFNN, ([3, 4, 4, 3],), "gaussian", [WALK, HOLED], {}),
    "classes": (models.SFNN, ([3, 4, 2],), "categorical", [WALK, TEXTS[0]], {}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_replayed_fit_is_the_plain_one(case, steps):  # noqa: F811
    kind, sizes, output, data, options = CASES[case]
    plain, replayed = (
        kind(*sizes, output=output, seed=0, dtype=np.float64).fit(
            *data, epochs=10, jit=jit, **options
        )
        for jit in (False, True)
    )
    assert_close(replayed, plain)
    assert steps[-1].replays >= 5, steps[-1].obstacle

"""`jit` on the GPU: its own kernels and graphs give the plain call's numbers, in few launches."""

from copy import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minigrad as mg
from minigrad import data, models
from minigrad.arrays import devices
from minigrad.optim.loop import training
from minigrad.replay.cuda_source import FOR_FLOATS, FORMULAS
from minigrad.replay.jit import Jitted
from tests.models.test_contract import TABLE
from tests.nocard import Counts

pytestmark = pytest.mark.usefixtures("gpu")


def assert_replays_alike(f, *examples, capture=False):
    step = mg.jit(f, capture=capture)
    for scale in (1, 2):  # the second call shows that nothing of the first was kept
        found = []
        for function in (f, step):
            mg.seed(scale)
            found.append(function(*[devices.asarray(scale * x) for x in examples]))
        for at, (plain, replayed) in enumerate(zip(*found, strict=True)):
            tolerance = 1e-5 if plain.dtype == np.float32 else 1e-12
            assert replayed.dtype == plain.dtype
            assert_allclose(
                replayed.get(), plain.get(), tolerance, tolerance, err_msg=f"result {at}"
            )
    assert step.replays, step.obstacle


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_formula_at_every_kind_of_value(dtype):
    ufuncs = [f for f in [*FORMULAS, *FOR_FLOATS] if isinstance(f, np.ufunc)]
    of_bits = np.bitwise_and, np.bitwise_or, np.invert

    def f(x):
        row, column = x[None], x[:, None]
        for ufunc in ufuncs:
            operands = (row > 0, column > 1) if ufunc in of_bits else (row, column)
            yield ufunc(*operands[: ufunc.nin])
        yield from (np.where(row, column, -np.inf), x.astype(bool), (x > 0) + (x < 1), 3 / x)
        yield (x > 0).astype(np.int64) * -(2**60 + 1) < -(2**60)

    values = np.array([-np.inf, -2.5, -1, 0, 0.1, 1, 3, np.inf, np.nan], dtype)
    assert_replays_alike(lambda x: list(f(x)), values)


def overlapping_writes(x):
    y = x + 1
    before = y[0] * x
    y[1:] += y[:-1]
    y[0] = y[2] * 2
    z = y.copy()
    z[...] = z.T @ z
    return before, y + y.T, y[::-1] - y, z


WORK = {
    "writes and views": overlapping_writes,
    "sums": lambda x: [(2 * x).reshape(2, 4, 2).sum(axis) + 1 for axis in (None, 1, (0, 2), -1)],
    "joins": lambda x: [np.concatenate([x + 1, x[:, :1], x.T], 1) * 2, np.stack([x, x * x], 1)],
    "products": lambda x: [
        (a + 1) @ b
        for a in (x[0], x, x[:3].T.T, x.reshape(2, 1, 2, 4))
        for b in (x[1], x.T, x[:, :1], x.reshape(2, 4, 2))
    ],
    "draws": lambda x: [
        x + mg.random.current().uniform(4),
        mg.random.current().normal((3, 3), np.float64),
        mg.random.current().normal(4),
        mg.random.current().integers(7, 20),
    ],
    "a draw that stays CuPy's": lambda x: [
        mg.random.current().uniform(4, np.float16).astype(float),
        mg.random.current().uniform(4),
    ],
}


@pytest.mark.parametrize("capture", [False, True])
@pytest.mark.parametrize("case", WORK)
def test_calls_that_share_kernels(case, capture):
    x = np.random.default_rng(0).normal(size=(4, 4))
    assert_replays_alike(WORK[case], x, capture=capture)


@pytest.fixture
def replays(transfers, monkeypatch):
    """Makes `fit` replay any run. Gives a function that returns the counts of each replay."""

    def counts_of(fit, capture):
        counts, steps = [], []

        class Counted(Jitted):
            def __call__(self, *args):
                transfers.reset()
                before, result = self.replays, super().__call__(*args)
                counts.extend([copy(transfers)] * (self.replays - before))
                return result

        def jit(f, strict):
            steps.append(Counted(f, strict, capture))
            return steps[-1]

        monkeypatch.setattr(training, "_WORTH_RECORDING", 0)
        monkeypatch.setattr(mg, "jit", jit)
        model = fit()
        assert len(counts) >= 3, steps[-1].obstacle
        return model, counts

    return counts_of


@pytest.mark.parametrize("capture", [False, True])
@pytest.mark.parametrize("name", [name for name in TABLE if name != "OneGram"])
def test_every_model_replays_its_step_with_no_transfer(name, capture, replays):
    def fit(jit=True):
        row = TABLE[name]
        return row.fit(row.new(dtype=np.float64), epochs=10, batch_size=11, jit=jit)

    model, counts = replays(fit, capture)
    if counts[-1].counted:
        assert (counts[-1].to_host, counts[-1].to_device) == (0, 0)
        assert (counts[-1].graphs > 0) == capture
    for key, expected in fit(jit=False).state_dict().items():
        assert_allclose(model.state_dict()[key], expected, 1e-6, 1e-8, err_msg=key)


def test_the_rbms_step_is_few_launches(replays):
    def fit():
        return models.RBM(64, 16, seed=0).fit(data.digits()[0][:1000], epochs=1, method="pcd")

    step = replays(fit, capture=False)[1][-1]
    captured = replays(fit, capture=True)[1][-1]
    if step.counted:
        assert step.kernels + step.products <= 30
        assert captured == Counts(kernels=captured.kernels, graphs=1) and captured.kernels <= 12

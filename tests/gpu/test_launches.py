"""What `jit` merges on the GPU: how few launches are left, and that no two threads race."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import minigrad as mg
from minigrad import models, nn
from minigrad.arrays import devices
from minigrad.replay import kernels
from minigrad.replay.program import Buffer, StridedView
from tests.gpu.test_replay import assert_replays_alike, replays  # noqa: F401 (a fixture)

X = np.random.default_rng(0).normal(size=(4, 4))


def reductions(x):
    holed = np.where(x > 1, np.nan, x)
    for axis in (None, 0, -1):
        yield from (holed.max(axis), x.min(axis), (x > 0).any(axis), (x > -1).all(axis))
        yield from (x.any(axis), (x > 0).sum(axis), x[:1].sum(axis), ~(x > 0).sum(axis))


def with_dtypes(x):
    narrow = (1e30 * x).astype(np.float32)
    yield np.square(narrow, dtype=np.float64)
    yield np.multiply(narrow, 0.1, dtype=np.float64)
    yield narrow.sum(0, np.float64, keepdims=True)
    yield x.sum(axis=1, dtype=np.float32)
    yield (x > 0).sum(axis=1, dtype=bool)


def slices_of_one_array(x):
    y = x + 1
    y[0] *= 2
    y[1] = y[0] + y[2]
    y[2:, ::2] = y[2:, 1::2] - 1
    y[3] = y[:, 3] * y[0, ::-1]
    return [y, y[:2].sum(0)]


MERGED = {
    "reductions": lambda x: list(reductions(x)),
    "dtypes": lambda x: list(with_dtypes(x)),
    "slices of one array": slices_of_one_array,
    "einsums": lambda x: [
        np.einsum(subscripts, x, 2 * x)
        for subscripts in ("ij,ij->j", "ij,ij->", "ij,ij->ji", "ii,ii->", "ij,ji->i", "ij,ij")
    ],
}


@pytest.mark.parametrize("case", MERGED)
def test_merged_calls_give_the_plain_numbers(gpu, case):
    assert_replays_alike(MERGED[case], X)


def test_many_changing_numbers_arrive_by_one_launch(transfers):
    def f(x, a, n):
        return [x * (a + k) for k in range(20)] + [x.astype(np.float32) * a, (x > 0) * n]

    step, x = mg.jit(f), devices.asarray(X)
    for a, n in [(0.5, 1), (1.5, 2), (2.5, 3), (-0.1, -(2**40))]:
        transfers.reset()
        replayed = step(x, a, n)
    if transfers.counted:
        assert transfers.to_device == 0 and transfers.kernels <= 2 + len(replayed)
    assert step.obstacle is None
    for actual, expected in zip(replayed, f(X, a, n), strict=True):
        np.testing.assert_array_equal(actual.get(), expected, strict=True)


def launches(f, transfers):
    step, x = mg.jit(f), devices.asarray(np.ones(16, np.float32))
    step(x)
    transfers.reset()
    step(x)
    return transfers.kernels - 1  # the result's copy


def test_a_call_of_cupys_costs_one_launch(no_card, transfers):
    assert launches(lambda x: np.arctan(x + 1) * 2, transfers) == 3


def test_the_slope_of_tanh_is_merged(no_card, transfers):
    assert launches(mg.grad(lambda x: np.tanh(np.tanh(np.tanh(x))).sum()), transfers) <= 3


def test_a_ladder_step_is_few_launches_and_backs_nothing_up(no_card, replays, monkeypatch):  # noqa: F811
    from minigrad.replay.recording import Recording

    run, backups = Recording._run, []
    monkeypatch.setattr(Recording, "_run", lambda self: (backups.append(self.undone), run(self)))
    x, labels = np.random.default_rng(0).random((80, 8), np.float32), np.arange(80) % 3
    ladder = models.Ladder([8, 10, 7, 5, 5, 5, 3], seed=0)  # as deep as the published one
    counts = replays(lambda: ladder.fit(x, labels, epochs=1, batch_size=10), capture=False)[1]
    assert min(step.kernels for step in counts) <= 250  # a step that also records has more
    assert sum(array.nbytes for array in backups[-1]) <= 16  # at most the labels' extremes


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_a_recurrent_layer_keeps_its_fused_backward_pass(no_card, transfers, kind):
    layer, x = kind(3, 4), mg.ones((20, 2, 3))
    layer(x)[0][-1].sum().backward()
    assert transfers.products <= 2 * 20 + 3


# ------------------------------------------------------------------------------------------ races


def test_the_harness_catches_a_planted_race(no_card, monkeypatch):
    """The sum is put into the kernel that is still making its terms."""
    from tests.nocard.races import Race

    def f(x):
        y = x + 1
        return [y, y + y.T]

    assert_replays_alike(f, X)
    monkeypatch.setattr(kernels, "_earliest_stage", lambda accesses, history: 0)
    with pytest.raises(Race, match="meets another's"):
        assert_replays_alike(f, X)


@pytest.mark.parametrize(
    ("line", "gap", "races"),
    [
        ("p0[i] = p1[i];", 0, False),
        ("p0[i] = p1[i];", 4, True),
        ("p0[i] = p1[i];", 32, False),
        ("p0[i * 2] = p1[i * 2];", 4, False),
        ("p0[0] = p1[i];", 64, True),
        ("p0[i] = p2[i];", 0, True),
        ("for (ptrdiff_t j = 0; j < 2; j++) { p0[i] = p1[i + j]; }", 0, True),
    ],
)
def test_the_check_for_races(no_card, line, gap, races):
    from tests.nocard.races import Race, check

    source = f"void replayed(float* p0, float* p1, bool* p2)\n  CUPY_FOR(i, 8) {{\n    {line}\n  }}"
    try:
        check(source, [512, 512 + gap, 512])
    except Race:
        assert races
    else:
        assert not races


BUFFER = Buffer("temporary", 2000, "gpu")
AXES = st.lists(st.tuples(st.integers(1, 4), st.integers(-6, 6)), max_size=3)


@st.composite
def views(draw):
    dtype, axes = np.dtype(draw(st.sampled_from(["?", "f4", "f8"]))), draw(AXES)
    strides = tuple(step * dtype.itemsize for _, step in axes)
    offset = 1000 + draw(st.integers(-4, 4)) * dtype.itemsize
    return StridedView(BUFFER, offset, tuple(n for n, _ in axes), strides, dtype)


@settings(max_examples=200)
@given(views(), views())
def test_views_overlap_if_they_share_a_byte(a, b):
    def bytes_of(view):
        return {
            view.offset + int(np.dot(index, view.strides)) + byte
            for index in itertools.product(*map(range, view.shape))
            for byte in range(view.dtype.itemsize)
        }

    assert a.overlaps(b) == bool(bytes_of(a) & bytes_of(b))

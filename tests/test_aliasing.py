"""Views, copies and scalars, on tensors and under `jit` and `vmap`, against plain NumPy."""

import copy
import gc
import operator
import pickle
import random
import types
import weakref

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose

import minigrad as mg
from minigrad.arrays.batched import as_for_one_row

pytestmark = pytest.mark.filterwarnings("error:jit calls")
XS = np.random.default_rng(0).normal(size=(4, 3, 3, 2))

# In these templates, a and b are earlier arrays, and i is an integer computed from the input.
DERIVED = """
    a[i] | a[i] | a[i] | a[i, ...] | a[:, i] | a[..., i] | a[i, j] | a[None, i] | a[i[...]]
    a[0] | a[1:] | a[::-1] | a[..., ::2] | a[...] | a[()] | a[[1, 0]] | a[0, ...]
    a.T | a.reshape(-1) | a.ravel() | a.squeeze() | a[:1].squeeze() | np.atleast_1d(a)
    np.atleast_3d(a) | np.fliplr(a) | np.flipud(a) | np.rot90(a) | np.rollaxis(a, -1)
    np.reshape(a, -1, order="F") | np.split(a, [1])[1] | np.expand_dims(a, 0)
    a.copy() | np.copy(a) | copy.copy(a) | copy.deepcopy(a) | a.astype(float) | a.sum() | a * b
"""
WRITES = """
    a += 1 | a *= 0.5 | a -= b.sum() | a += b | a[i] = b.sum() | a[i] += 2 | a[0] = 3
    a[..., j] *= -1 | np.negative(a[...], a[...]) | np.add.at(a, i, 1)
"""
DERIVED, WRITES = (
    [part.strip() for line in text.strip().splitlines() for part in line.split("|")]
    for text in (DERIVED, WRITES)
)


def compiled(lines):
    scope = {"np": np, "copy": copy}
    names = ", ".join(sorted({line.split()[0] for line in lines if line.split()[0][1:].isdigit()}))
    exec("\n    ".join(["def f(x):", *lines, f"return [{names}]"]), scope)
    return scope["f"]


def random_program(seed):
    """The lines of a function that NumPy can run. It returns all its variables."""
    rng, count = random.Random(seed), 1
    lines = ["i, j = x[0, 0].argmax(), x[1, 1].argmin()", "v0 = x * 1"]
    while len(lines) < 14:
        a, b = (f"v{rng.randrange(count)}" for _ in range(2))
        if is_write := rng.random() < 0.4:
            line = f"{a} = {a}; a, b = {a}, {b}; {rng.choice(WRITES)}; {a} = a"
        else:
            line = f"v{count} = {a}; a, b = {a}, {b}; v{count} = {rng.choice(DERIVED)}"
        try:
            for x in XS:
                compiled([*lines, line])(x)
        except (IndexError, TypeError, ValueError):
            continue
        lines.append(line)
        count += not is_write
    return lines


def assert_same(found, expected):
    for a, b in zip(found, expected, strict=True):
        assert_allclose(mg.raw(a), mg.raw(b), atol=1e-9, strict=True)


def looped(f, xs=XS):
    return [np.stack(rows) for rows in zip(*[f(x.copy()) for x in xs], strict=True)]


def check_everywhere(f):
    """NumPy's own results, from tensors, replays and batches."""
    expected = looped(f)
    for kind in np.array, mg.tensor:
        for version in f, mg.jit(f):
            assert_same(looped(lambda x: map(mg.raw, version(kind(x)))), expected)  # noqa: B023
        assert version.replays == len(XS)
        assert_same(mg.vmap(f)(kind(XS)), expected)
    both = mg.jit(mg.vmap(f))
    both(-XS)
    assert_same(both(XS), expected)
    nested = mg.vmap(mg.vmap(f))(XS.reshape(2, 2, *XS.shape[1:]))
    assert_same([y.reshape(len(XS), *y.shape[2:]) for y in nested], expected)


def check_gradients(f):
    def loss(x):
        return sum(np.sin(y).sum() for y in f(x))

    def slope(x):
        return [mg.grad(loss)(x)]

    step, expected = 1e-6 * XS[1], looped(slope)
    difference = loss(XS[0] + step) - loss(XS[0] - step)
    assert_allclose(2 * np.sum(expected[0][0] * step), difference, atol=1e-10, rtol=1e-4)
    assert_same(looped(mg.jit(slope)), expected)
    assert_same(mg.vmap(slope)(XS), expected)


@pytest.mark.parametrize("seed", range(40))
def test_a_random_program(seed):
    lines = random_program(seed)
    print(*lines, sep="\n")
    check_everywhere(compiled(lines))
    check_gradients(compiled(lines))


@pytest.mark.parametrize("view", sorted(set(DERIVED) - {"a * b", "np.fliplr(a)"}))
@pytest.mark.parametrize("source", ["v0", "v0[:, j]", "v0.sum()", "v0[0, 0, 0, ...]"])
def test_a_write_on_either_side_of_a_view_or_copy(source, view):
    start = ["i, j = x[0, 0].argmax(), x[1, 1].argmin()", "v0 = x * 1", f"v1 = a = {source}"]
    f = compiled([*start, f"v2 = v3 = {view}", "v2 += 1", "v4 = v2 * 1", "v0 *= 2", "a -= 5"])
    try:
        f(XS[0])
    except (IndexError, ValueError) as error:
        with pytest.raises(type(error)):
            mg.vmap(f)(XS)
    else:
        check_everywhere(f)


@pytest.mark.parametrize(
    "view",
    [
        np.fliplr,
        np.matrix_transpose,
        np.linalg.diagonal,
        np.real_if_close,
        lambda a: np.dsplit(a, 2)[1],
        lambda a: np.ravel(a, "K"),
        lambda a: np.ravel(a.T, "F"),
        lambda a: np.transpose(a=a),
        lambda a: np.einsum("iij->ij", a),
        lambda a: np.meshgrid(a[0, 0], a[1, 1], copy=False)[0],
        lambda a: sliding_window_view(a, 2, 0),
    ],
)
def test_under_vmap_any_view_sees_a_later_write(view):
    def f(x):
        seen = view(x)
        x[1:] *= 3
        x += 1
        return [seen]

    assert_same(mg.vmap(f)(XS), looped(f))


@pytest.mark.parametrize("kind", [np.array, mg.tensor])
def test_a_replay_writes_into_state_through_a_picked_row(kind):
    def run(wrap):
        table = kind(XS[0, 0])

        @wrap
        def step(x):
            row = table[(table @ x).argmax()]
            row -= x

        for x in XS.reshape(-1, 2):
            step(x)
        return [table]

    assert_same(run(mg.jit), run(lambda f: f))


def test_a_picked_row_that_is_kept_stays_a_view():
    state = types.SimpleNamespace(table=np.zeros((2, 2)), row=np.zeros(2))

    @mg.jit(strict=False)
    def choose(x):
        state.row = state.table[x.argmax()]

    for _ in range(8):
        choose(np.arange(2))
        state.row += 1
    assert_allclose(state.table, [[0, 0], [8, 8]])


def test_a_picked_row_of_a_shared_tensor_sees_a_later_write():
    def f(x):
        table = mg.tensor(XS[0, 0])
        row = table[x[0, 0].argmax()]
        table += 1
        row *= x.sum()
        return [mg.raw(row), mg.raw(table)]

    check_everywhere(f)


def test_an_entry_of_a_tensor_of_integers_picks_a_view():
    table = mg.zeros((2, 2))
    row = table[mg.tensor([1, 0])[0]]
    row += 1
    assert table.tolist() == [[0, 0], [1, 1]]


@pytest.mark.parametrize(
    "write",
    [
        lambda a: np.cumsum(a, 0, None, a),
        lambda a: a.sum(0, None, a[1:2], True),
        lambda a: a.clip(0, 1, a),
        lambda a: np.round(a * 2, 0, a),
        lambda a: np.dot(a[0] * 1, np.tri(2), a[1]),
        lambda a: np.concatenate([a[1:] * 2, a[:1] * 2], 0, a),
        lambda a: np.nan_to_num(a, False),
    ],
)
def test_an_output_passed_by_position(write):
    def f(x):
        write(x)[...] += 1
        return [x]

    assert_same(mg.vmap(f)(XS), looped(f))
    state, expected = XS[0].copy(), XS[0].copy()
    step = mg.jit(lambda: f(state))
    for _ in range(3):
        assert_same(step(), f(expected))
    assert_allclose(state, expected)


def test_a_tensor_as_an_output_passed_by_position_leaves_its_graph():
    def f(x):
        y = x * 1
        np.round(x, 0, y)
        return (x * y).sum()

    assert_allclose(mg.grad(f)(np.array([0.9, 2.2])), [1, 2])


@pytest.mark.parametrize("kind", [np.array, mg.tensor])
def test_a_tracer_cannot_be_pickled(kind):
    with pytest.raises(RuntimeError, match="pickling"):
        mg.jit(lambda x: mg.raw(x).__reduce_ex__(4))(kind(XS))
    with pytest.raises(TypeError, match="each row"):
        mg.vmap(lambda x: pickle.loads(pickle.dumps(x)))(kind(XS))


def test_wrapping_an_op_for_vmap_makes_no_reference_cycle():
    gc.disable()
    try:
        wrapper = weakref.ref(as_for_one_row(operator.neg))
        assert wrapper() is None
    finally:
        gc.enable()

"""`vmap` against a loop over the rows. tests/ops/test_batched.py does the same for every op."""

import dataclasses
import math
import operator
import tracemalloc

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad import nn, stochastic
from minigrad.arrays import devices
from minigrad.arrays.batched import Batch
from minigrad.functional.trees import leaves, map_leaves

RNG = np.random.default_rng(0)
X, Y, W = RNG.normal(size=(3, 4)), RNG.normal(size=(3, 4)), RNG.normal(size=(4, 4))


def looped(f, in_axes=None):
    """The oracle: `f` on each row of the arguments whose axis is 0, stacked."""

    def mapped(*args):
        pairs = list(zip(args, in_axes or [0] * len(args), strict=True))
        size = next(len(leaves(x)[0]) for x, axis in pairs if axis == 0)
        results = [
            f(*[x if axis is None else map_leaves(operator.itemgetter(i), x) for x, axis in pairs])
            for i in range(size)
        ]
        return map_leaves(lambda *rows: np.stack(rows), *results)

    return mapped


def same(found, expected):
    for a, b in zip(leaves(found), leaves(expected), strict=True):
        a, b = (devices.asarray(mg.raw(x), "cpu") for x in (a, b))
        assert_allclose(a, b, rtol=1e-9, atol=1e-11, strict=True)


@pytest.fixture
def no_loop(monkeypatch):
    def refuse(self, function, *args, **kwargs):
        raise AssertionError(f"{function} has no batching rule")

    monkeypatch.setattr(Batch, "loop", refuse)


# ------------------------------------------------------------------------------ axes and results


def test_axes_follow_the_trees():
    def f(p, x, scale):
        return {"y": scale * p["w"] @ x + p["b"], "w": p["w"], "one": 1.0}

    out_axes = {"y": -1, "w": None, "one": 0}
    found = mg.vmap(f, ({"w": None, "b": 0}, 1), out_axes)({"w": W, "b": Y}, X.T, scale=X[:, 0])
    same(found, {"y": X[:, 0] * (W @ X.T) + Y.T, "w": W, "one": np.ones(3)})


def test_arrays_give_arrays_and_tensors_give_tensors(device):
    x = mg.tensor(X, np.float32)
    array, tensor = mg.vmap(lambda a, b: (2 * a, np.sin(b).sum()))(mg.raw(x), x)
    assert type(array) is type(mg.raw(x)) and array.dtype == tensor.dtype == np.float32
    assert (tensor.shape, tensor.device, tensor.requires_grad) == ((3,), device, False)


def test_results_are_the_callers_own():
    x = X.copy()
    row, shared = mg.vmap(lambda a, b: (a, b), (0, None))(x, x)
    row[...] = shared[...] = 0
    assert_array_equal(x, X)


def test_an_empty_batch():
    found = mg.vmap(lambda x: (x.reshape(-1, 2) @ x[:2], np.convolve(x, x)))(X[:0])
    assert [part.shape for part in found] == [(0, 2), (0, 7)]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mg.vmap(np.add)(X, W), ValueError, r"sizes \[3, 4\]"),
        (lambda: mg.vmap(np.sin, None)(X), ValueError, r"sizes \[\]"),
        (lambda: mg.vmap(np.add, (0,))(X, X), ValueError, "in_axes must be"),
        (lambda: mg.vmap(np.sin, 2)(X), ValueError, "axis 2"),
        (lambda: mg.vmap(np.add)(X, 1.0), ValueError, "in_axes=None"),
        (lambda: mg.vmap(np.sin, 0, None)(X), ValueError, "differs from row to row"),
        (lambda: mg.vmap(lambda x: "text")(X), TypeError, "not str"),
        (lambda: mg.vmap(lambda x: x if x[0] > 0 else -x)(X), TypeError, "np.where for `if`"),
        (lambda: mg.vmap(lambda x: math.exp(x[0]))(X), TypeError, "each row"),
        (lambda: mg.vmap(lambda x: x[0].item())(mg.tensor(X)), TypeError, "each row"),
        (lambda: mg.vmap(lambda x: x.numpy())(mg.tensor(X)), TypeError, "each row"),
        (lambda: mg.vmap(lambda x: np.array([x[0], 1]))(X), TypeError, "np.stack"),
        (lambda: mg.vmap(lambda i: W[i])(np.arange(2)), TypeError, r"mg.tensor\(table\)"),
        (lambda: mg.vmap(lambda x: x[x > 0])(np.tri(3)), TypeError, "different shapes"),
        (lambda: mg.vmap(lambda x: operator.iadd(W[0].copy(), x))(X), TypeError, "all rows share"),
        (lambda: mg.vmap(lambda x: np.copyto(np.zeros(4), x))(X), TypeError, "all rows share"),
        (lambda: mg.vmap(lambda x: np.sum(x, out=np.zeros(())))(X), TypeError, "all rows share"),
        (lambda: mg.vmap(lambda x: np.diag(x[None]).fill(0))(X), ValueError, "read-only"),
        (lambda: mg.vmap(nn.BatchNorm1d(2))(X.reshape(3, 2, 2)), TypeError, r"\.eval\(\)"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_value_that_escapes_cannot_be_read():
    kept = []
    mg.vmap(lambda x: kept.append(x.sum()) or x)(mg.tensor(X))
    assert "3 rows" in repr(kept[0])
    with pytest.raises(TypeError, match="return it"):
        kept[0].item()
    with pytest.raises(TypeError, match="return it"):
        mg.grad(lambda x: mg.vmap(lambda row: kept.append(row.sum()))(x) or kept[-1])(X)


# ------------------------------------------------------------------------------------------ rules


@st.composite
def indices(draw, shape):
    """An index that mixes arrays, masks and basic parts, with three versions of each array."""
    parts, axis, rng = [], 0, np.random.default_rng(draw(st.integers(0, 9)))
    while axis < len(shape) and (kind := draw(st.integers(0, 7))) < 7:
        n = shape[axis]
        if kind == 6 and len(parts) < 5:
            parts.append(None)
        elif kind == 5:
            parts.append(...)
            axis += draw(st.integers(0, len(shape) - axis))
            rest = [rng.integers(-m, m, (3, 2)) for m in shape[axis:]]
            return parts + [draw(st.sampled_from([part, slice(None)])) for part in rest]
        else:
            size = draw(st.sampled_from([(), (2,), (3, 1)]))
            mask = np.tile(np.arange(n) < 2, (3, 1))
            parts.append([1, slice(1, None), mask, rng.integers(-n, n, (3, *size))][min(kind, 3)])
            axis += 1
    return parts


@settings(max_examples=150)
@given(parts=indices((2, 3, 4, 2)), data=st.data())
def test_reading_writing_and_adding_at_any_index(parts, data):
    axes = [
        data.draw(st.sampled_from([0, None])) if isinstance(part, np.ndarray) else None
        for part in parts
    ]
    parts = [
        p[0] if isinstance(p, np.ndarray) and a is None else p
        for p, a in zip(parts, axes, strict=True)
    ]

    def f(x, *index):
        written, added, filled = x.copy(), x.copy(), x.copy()
        written[index] = 2 * x[index]
        np.add.at(added, index, x[index] ** 2)
        filled[index] = x.sum()
        return x[index], written, added, filled

    x = np.arange(144.0).reshape(3, 2, 3, 4, 2)
    same(mg.vmap(f, (0, *axes))(x, *parts), looped(f, (0, *axes))(x, *parts))


@settings(max_examples=60)
@given(
    shapes=hnp.mutually_broadcastable_shapes(signature=np.matmul.signature, max_dims=2, max_side=3),
    axes=st.sampled_from([(0, 0), (0, None), (None, 0)]),
)
def test_any_matrix_product(shapes, axes):
    args = [
        RNG.normal(size=shape if axis is None else (2, *shape))
        for shape, axis in zip(shapes.input_shapes, axes, strict=True)
    ]
    same(mg.vmap(np.matmul, axes)(*args), looped(np.matmul, axes)(*args))


@pytest.mark.parametrize("kind", [np.array, mg.tensor])
def test_ops_at_a_place_that_differs_by_row(kind):
    def f(x):
        return np.take(x, np.argmax(x)), mg.replace(W[0], np.argmax(x), x[0])

    same(mg.vmap(f)(kind(X)), looped(f)(X))


def test_a_product_with_a_sparse_matrix(no_loop):
    sparse = scipy.sparse.csr_array(np.tril(W))
    found = mg.vmap(lambda x: (x @ sparse, np.matmul(sparse, x), np.matmul(sparse, x[:, None])))(X)
    same(found, [X @ np.tril(W), X @ np.tril(W).T, np.tril(W) @ X[..., None]])


def test_writes_have_numpys_meaning(no_loop):
    def f(x):
        a = np.zeros_like(x, shape=(2, 4))
        a[0] = x
        for row in a:
            row += 1
        a[0, 0], a[1, 1] = a[1, 1], a[0, 0]
        first = total = a.sum()
        total += 1
        np.multiply(a.T[::2], x[0], out=a.T[1::2])
        return a, first, total

    same(mg.vmap(f)(X), looped(f)(X))


def with_writes(w, x):
    x += 1
    buffer, shared = mg.zeros((2, 4), float), w * 2
    buffer[0] = x
    shared[1] *= x
    for row in buffer:
        row += shared[1:3].sum(axis=0)
    np.add.at(buffer[1], np.argsort(x) // 2, x**2)
    buffer.T[np.argmax(x)] = w[0, :2]
    return np.sin(buffer).sum() + np.where(x > 1, np.sqrt(x - 1), 0).sum() + (shared**2).sum()


@pytest.mark.filterwarnings("ignore:invalid value")
def test_tracked_writes_and_the_nan_guard():
    x, axes = mg.tensor(X), (None, 0)
    same(
        mg.vmap(with_writes, axes)(mg.tensor(W), x), looped(with_writes, axes)(mg.tensor(W), x + 0)
    )
    same(x, X)
    slopes = mg.grad(with_writes, (0, 1))
    for_w, for_x = looped(slopes, axes)(W, X)
    same(mg.vmap(slopes, axes)(W, X), [for_w, for_x])
    total = mg.grad(lambda *args: mg.vmap(with_writes, axes)(*args).sum(), (0, 1))
    same(total(W, X), [for_w.sum(axis=0), for_x])
    assert mg.gradcheck(total, W, X)


def test_backward_inside_leaves_no_plausible_gradient():
    w = mg.tensor(W[0], requires_grad=True)
    mg.vmap(lambda x: (x @ w).backward())(X)
    with pytest.raises(TypeError, match=r"vmap\(grad\(f\)\)"):
        w.grad.numpy()


def test_a_function_with_no_rule_goes_row_by_row():
    def f(x):
        square = np.outer(x, x)
        np.fill_diagonal(square, x[0])
        square[square < 0] = 0
        return (
            square,
            np.polyfit(x, x**2, 1),
            np.histogram(x, 2),
            np.unique_counts(x),
            np.fft.fft(x).real,
        )

    same(mg.vmap(f)(X), looped(f)(X))


# ------------------------------------------------------------------------------------ composition


def loss(w, x, y):
    return np.sum((np.tanh(w @ x) - y) ** 2) + np.sum(w**2) + w[0, 1] * w[2].sum()


def test_gradients_row_by_row(no_loop, device):
    args, axes = [mg.tensor(a) for a in (W, X, Y)], (None, 0, 0)
    for transform in mg.grad, mg.value_and_grad, mg.hessian:
        same(mg.vmap(transform(loss), axes)(*args), looped(transform(loss), axes)(*args))


def test_gradients_through_a_vmap(no_loop, device):
    def total(over):
        return lambda w, x: np.sin(over(loss, (None, 0, 0))(w, x, mg.tensor(Y))).sum()

    args = mg.tensor(W), mg.tensor(X)
    for transform in mg.grad, mg.hessian:
        same(transform(total(mg.vmap), (0, 1))(*args), transform(total(looped), (0, 1))(*args))


def test_any_nesting_to_second_order(no_loop):
    def f(over):
        def inner(w, x):
            slopes = over(mg.grad(loss), (None, None, 0))(w, x, Y)
            return over(lambda s: np.sin(s @ x).sum())(slopes).prod()

        return lambda w, x: over(mg.grad(inner), (None, 0))(w, x)

    same(f(mg.vmap)(W / 9, X), f(looped)(W / 9, X))
    assert mg.gradcheck(f(mg.vmap), W / 9, X, order=2)


def test_an_inner_vmap_may_close_over_an_outer_row():
    table = mg.vmap(lambda x: mg.vmap(lambda y: x @ y)(W))(X)
    same(table, X @ W.T)
    same(
        mg.vmap(mg.vmap(np.add, (None, 0)), (0, None), 2)(X, W), (X[:, None] + W).transpose(1, 2, 0)
    )


def test_a_shared_weight_needs_no_gradient_for_each_row():
    layer, x = nn.Linear(200, 200), mg.random.normal((500, 200))
    table, indices = nn.Embedding(200, 200), np.arange(500) % 200
    tracemalloc.start()
    mg.vmap(lambda x, i: layer(x) @ layer.weight + table(i))(x, indices).sum().backward()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6  # 500 such gradients take 80 MB


def test_a_users_primitive_that_reads_its_arguments():
    @mg.primitive
    def solve(a, b):
        return scipy.linalg.solve(a, b)

    solve.vjp(1)(lambda g, out, a, b: scipy.linalg.solve(a.T, g))
    inverse = np.linalg.inv(W)
    same(mg.vmap(solve, (None, 0))(W, X), X @ inverse.T)
    same(mg.vmap(mg.grad(lambda x, y: solve(W, x) @ y))(X, Y), Y @ inverse)
    same(mg.grad(lambda x: np.sum(mg.vmap(solve, (None, 0))(W, x) * Y))(X), Y @ inverse)
    same(mg.jacobian(lambda x: solve(W, x))(X[0]), inverse)


def test_a_grad_that_runs_in_the_outer_backward_pass_is_still_one_rows():
    def energy(w, x):
        return np.sin(w @ x).sum()

    op = mg.primitive(energy)
    op.vjp(lambda g, out, w, x: g * mg.grad(energy)(w, x))
    slope = mg.checkpoint(lambda w, x: np.sum(mg.grad(energy)(w, x) ** 2))
    for f in op, slope:
        found, expected = (
            mg.grad(lambda w, f=f, over=over: over(f, (None, 0))(w, X) @ Y[:, 0])(W)
            for over in (mg.vmap, looped)
        )
        same(found, expected)


def test_a_checkpoint_inside_repeats_each_rows_noise():
    def gradient(wrap):
        mg.seed(0)
        return mg.grad(lambda x: mg.vmap(wrap(lambda r: nn.dropout(r) ** 2))(x).sum())(X)

    same(gradient(mg.checkpoint), gradient(lambda f: f))


def test_each_row_draws_its_own_noise(device):
    """Five standard errors: a false alarm once in 10⁶. Shared noise would give a spread of 0."""

    def f(x):
        return mg.random.normal(()), nn.dropout(x), stochastic.bernoulli(0 * x)

    found = mg.vmap(mg.vmap(f))(mg.ones((100, 100, 1)))
    for draws, std in zip(found, [1, 1, 0.5], strict=True):
        for axis in 0, 1:
            assert abs(draws.numpy().std(axis, ddof=1).mean() - std) < 5 * std / math.sqrt(2e4)
    assert mg.random.normal(2).shape == (2,)


# ----------------------------------------------------------------------------------------- layers


def first(layer, *args, **options):
    return layer, lambda x: layer(x, *args, **options)[0]


def itself(layer):
    return layer, layer


def attention():
    layer = nn.MultiheadAttention(4, 2, add_bias_kv=True)
    return layer, lambda x: layer(x, x, x, is_causal=True)[0]


LAYERS = {
    "linear": lambda: itself(nn.Sequential(nn.Linear(4, 3), nn.GELU(), nn.Linear(3, 2), nn.ELU())),
    "conv": lambda: itself(nn.Sequential(nn.Conv2d(2, 4, 2, 1, 1, groups=2), nn.MaxPool2d(2))),
    "conv1d": lambda: itself(nn.Sequential(nn.Conv1d(3, 2, 2), nn.ReLU(), nn.AvgPool2d(2, 1))),
    "transposed": lambda: itself(nn.Sequential(nn.ConvTranspose2d(2, 2, 2, 2), nn.MaxPool2d(3, 1))),
    "norms": lambda: itself(nn.Sequential(nn.LayerNorm(4), nn.GroupNorm(1, 3), nn.RMSNorm(4))),
    "batch norm": lambda: itself(nn.BatchNorm1d(3, track_running_stats=False)),
    "eval": lambda: itself(nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(), nn.Flatten()).eval()),
    "rnn": lambda: first(nn.RNN(4, 2, leak=0.3, bias=False)),
    "gru": lambda: first(nn.GRU(4, 2, bidirectional=True), lengths=[2, 1, 2]),
    "lstm": lambda: first(nn.LSTM(4, 2, 2)),
    "attention": attention,
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, no_loop, device):
    layer, call = LAYERS[name]()
    parameters = list(layer.to(np.float64).parameters())
    x = mg.tensor(RNG.normal(size=(3, 2, 3, 4)), requires_grad=True)

    def gradients(x):
        return mg.gradients(np.sin(call(x)).sum(), [x, *parameters])

    same(mg.vmap(gradients)(x), looped(gradients)(x))
    found, expected = (np.sin(over(call)(x)).sum() for over in (mg.vmap, looped))
    same(
        [found, mg.gradients(found, [x, *parameters])],
        [expected, mg.gradients(expected, [x, *parameters])],
    )
    out = call(x[0])
    seeds = mg.tensor(RNG.normal(size=(2, *out.shape)))

    def pull(seed):
        return mg.gradients(out, parameters, seed, retain_graph=True)

    same(mg.vmap(pull)(seeds), looped(pull)(seeds))


@pytest.mark.filterwarnings("error:jit calls")
@pytest.mark.parametrize("name", LAYERS)
def test_layers_row_by_row_under_replay(name):
    layer, call = LAYERS[name]()
    parameters = list(layer.to(np.float64).parameters())
    plain = mg.vmap(lambda x: mg.gradients(np.sin(call(x)).sum(), parameters))
    replayed = mg.jit(plain)
    for x in RNG.normal(size=(4, 2, 2, 3, 4)):
        same(replayed(x), plain(x))


@pytest.mark.filterwarnings("error:jit calls")
@pytest.mark.parametrize("over", [lambda f: f, mg.vmap])
def test_a_replay_catches_a_bad_label(over):
    loss = mg.jit(over(lambda logits, labels: nn.cross_entropy(logits, labels)))
    for _ in range(4):
        loss(X, np.array([0, 1, 3]))
    with pytest.raises(ValueError, match="label 4"):
        loss(X, np.array([0, 4, 3]))


@pytest.mark.parametrize("name", [name for name in LAYERS if name not in ("gru", "attention")])
def test_an_ensemble_that_differs_in_any_one_parameter(name):
    layer, x = LAYERS[name]()[0].to(np.float64), RNG.normal(size=(2, 3, 4))
    for key, parameter in layer.named_parameters():

        def f(value, key=key):
            return np.sin(leaves(nn.functional_call(layer, {key: value}, x))[0]).sum()

        values = RNG.normal(size=(2, *parameter.shape))
        same(mg.vmap(mg.value_and_grad(f))(values), looped(mg.value_and_grad(f))(values))


def test_labels_and_indices_that_differ_by_row(no_loop, device):
    table, labels = nn.Embedding(4, 4, 0, dtype=np.float64), mg.tensor([[3, 0], [1, 1], [2, 0]])

    def loss(labels):
        return nn.cross_entropy(table(labels), labels, label_smoothing=0.1, ignore_index=2)

    def results(over):
        each = over(lambda labels: mg.gradients(loss(labels), [table.weight]))(labels)
        return each, mg.gradients(over(loss)(labels).sum(), [table.weight])

    same(results(mg.vmap), results(looped))
    with pytest.raises(ValueError, match="4 is out of range"):
        mg.vmap(loss)(labels + 1)


@pytest.mark.parametrize("name", ["reinforce", "vimco", "muprop", "disarm", "darn", "exact"])
def test_estimators_are_unbiased_row_by_row(name):
    """Five standard errors: a false alarm once in 10⁶. Rows with the same noise are rejected."""
    slope = mg.grad(lambda a: stochastic.expectation(lambda h: (h**2).sum(axis=-1), a, name))
    found = mg.vmap(slope)(np.zeros((2000, 2)))
    assert abs(found.mean() - 0.25) < 5 * found[:, 0].std() / math.sqrt(2000) + 1e-12


# ------------------------------------------------------------------------------------------ trees


@dataclasses.dataclass(frozen=True)
class Line:
    slope: np.ndarray
    offset: float = 1.0

    def __post_init__(self):
        assert self.offset > 0


def test_dataclasses_are_trees():
    gradient = mg.grad(lambda line: line.slope @ X[0] - line.offset)(Line(Y[0]))
    same([gradient.slope, gradient.offset], [X[0], -1.0])
    found = mg.vmap(lambda line: [line], [{"slope": 0, "offset": None}])(Line(X))
    assert type(found[0]) is Line and found[0].offset.tolist() == [1, 1, 1]


def test_a_dataclass_with_a_derived_attribute_is_refused_and_not_left_stale():
    @dataclasses.dataclass
    class Square:
        side: float

        def __post_init__(self):
            self.area = self.side**2

    with pytest.raises(TypeError, match="area"):
        mg.grad(lambda square: square.area)(Square(2.0))
    assert mg.grad(lambda x, square: x * square.area)(1.0, Square(2.0)) == 4


def test_flatten_goes_both_ways_and_can_be_differentiated():
    tree = {"line": Line(X.astype(np.float32), 2), "rest": [None, Y[0]]}
    vector, unflatten = mg.flatten(tree)
    assert vector.shape == (17,) and vector[12] == 2
    same(unflatten(vector), {"line": Line(tree["line"].slope, 2.0), "rest": [None, Y[0]]})
    same(mg.grad(lambda v: unflatten(v)["rest"][1].sum())(vector), 1.0 * (np.arange(17) > 12))
    same(mg.grad(lambda t: mg.flatten(t)[0] @ vector)(tree), unflatten(vector))
    with pytest.raises(ValueError, match="17 numbers"):
        unflatten(vector[1:])
    with pytest.raises(TypeError, match="'text'"):
        mg.flatten([1.0, "text"])

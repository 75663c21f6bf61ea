"""One row for each op: the function, and how to draw a call of it. test_table.py runs them.

Every float array among the positional arguments is differentiated. Entries keep away from 0 and,
being random, from each other; test_corners.py covers what happens there.
"""

import itertools
import operator
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse
import scipy.special
import scipy.stats
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import minigrad as mg
import minigrad.scipy
from minigrad.functional.trees import leaves
from minigrad.guards.arguments import ADMITTED
from minigrad.ops.products import matmul

la = np.linalg


class Draw:
    """Draws the parts of one call. Hypothesis picks shapes and options, and a seed picks values."""

    def __init__(self, data):
        self.draw = data.draw
        self.rng = np.random.default_rng(self.int(0, 99))

    def int(self, low, high):
        return self.draw(st.integers(low, high))

    def one(self, *options):
        return options[self.int(0, len(options) - 1)]

    def flag(self):
        return self.one(False, True)

    def shape(self, least=0, most=3, empty=True):
        """The simplest draw is (2, 3), so that even a first example tells the axes apart."""
        ndim = self.one(*sorted(range(least, most + 1), key=lambda n: abs(n - 2)))
        return tuple(self.one(2 + i % 2, 3, 1, 4, 2, 0 if empty else 3) for i in range(ndim))

    def array(self, shape, low=None, high=2.0):
        if low is not None:
            return np.array(self.rng.uniform(low, high, shape))
        return np.array(self.rng.uniform(0.3, high, shape) * self.rng.choice([-1, 1], shape))

    def x(self, least=0, most=3, empty=True, **domain):
        return self.array(self.shape(least, most, empty), **domain)

    def shapes_within(self, shape, count):
        """Shapes that broadcast to `shape`."""
        tails = [shape[self.int(0, len(shape)) :] for _ in range(count)]
        return [tuple(self.one(n, n, 1) for n in tail) for tail in tails]

    def broadcastable(self, count, **domain):
        return [self.array(s, **domain) for s in self.shapes_within(self.shape(), count)]

    def axis(self, x, extra=0):
        return self.int(-x.ndim - extra, x.ndim + extra - 1)

    def axis_or_none(self, x):
        return None if x.ndim == 0 or self.int(0, 2) == 2 else self.axis(x)

    def some_axes(self, x, count=None):
        order = self.draw(st.permutations(range(x.ndim)))
        count = x.ndim - self.int(0, x.ndim) if count is None else count
        return tuple(i - self.one(0, x.ndim) for i in order[:count])

    def axes(self, x):
        return self.axis_or_none(x) if self.int(0, 2) < 2 else self.some_axes(x)

    def index(self, x):
        kind = self.int(0, 3) if x.size and x.ndim else 1
        if kind == 1:
            return self.draw(hnp.basic_indices(x.shape, allow_newaxis=True))
        if kind == 2:
            return self.rng.random(x.shape[: self.int(1, x.ndim)]) < 0.6
        parts = [self.rng.integers(-n, n, 5) for n in x.shape]  # more than n, so some repeat
        return tuple(self.one(part, slice(None), part.tolist()) for part in parts)

    def matrices(self, rows=None, columns=None):
        """A batch of matrices whose singular values are distinct and near 1."""
        rows = self.one(3, 2, 4, 1) if rows is None else rows
        columns = self.one(2, 4, 3, 1) if columns is None else columns
        batch = self.one((), (2,), (2, 1), (0,))
        u, s, vh = la.svd(self.rng.normal(size=(*batch, rows, columns)), full_matrices=False)
        return (u * np.linspace(2, 0.7, s.shape[-1])) @ vh

    def square(self):
        return self.matrices(*[self.one(3, 5, 2, 4, 1)] * 2)

    def positive_definite(self, upper=False):
        """With noise in the triangle that must not be read."""
        a = self.square()
        noise = np.triu(self.array(a.shape), 1)
        return a @ a.mT + (noise.mT if upper else noise)


class Row(NamedTuple):
    function: Any
    draw: Callable  # Draw -> (args, kwargs)
    reference: Callable  # the same on NumPy arrays
    run: Callable  # the same on tensors
    constant: bool  # whether the result carries no gradient


ROWS: dict[str, Row] = {}


def call(*args, **kwargs):
    return args, kwargs


def row(functions, draw, label="", reference=None, run=None, constant=False):
    """`functions` is one function, or the names of several in NumPy."""
    names = functions.split() if isinstance(functions, str) else [functions.__name__]
    for name in names:
        function = operator.attrgetter(name)(np) if isinstance(functions, str) else functions
        key = f"{name}-{label}" if label else name
        assert key not in ROWS
        ROWS[key] = Row(function, draw, reference or run or function, run or function, constant)


# ------------------------------------------------------------------------------------ elementwise

row(
    """negative positive conjugate reciprocal square cbrt absolute fabs exp exp2 expm1 sin cos
    arctan deg2rad radians rad2deg degrees sinh cosh tanh arcsinh sinc copy real real_if_close""",
    lambda d: call(d.x()),
)
row("sinc", lambda d: call(d.x(low=-0.06, high=0.06)), "near-zero")
row("sqrt log log1p log2 log10", lambda d: call(d.x(low=0.3)))
row("tan arcsin arccos arctanh", lambda d: call(d.x(high=0.9)))
row("arccosh", lambda d: call(d.x(low=1.2)))
BINARY = """add subtract multiply divide remainder fmod copysign hypot arctan2 logaddexp logaddexp2
    maximum minimum fmax fmin"""
row("heaviside", lambda d: call(*d.broadcastable(2)))
row(BINARY, lambda d: call(*d.broadcastable(2)))
row(BINARY, lambda d: call(*d.one(list, reversed)([d.x(), d.one(0.7, -1)])), "number")
row("power float_power", lambda d: call(np.array(abs((p := d.broadcastable(2))[0])), p[1]))
row("power", lambda d: call(d.x(), d.one(3, 2, 1, 0, -2, np.float32(3))), "whole")
row("power", lambda d: call(d.one(2, 0.5), d.x()), "base")
row("where", lambda d: call((p := d.broadcastable(3))[0] > 0, p[1], d.one(p[2], 0.5)))
row("select", lambda d: call([(p := d.broadcastable(4))[0] > 0, p[1] > 0], p[2:], 0.5))
row("clip", lambda d: call((p := d.broadcastable(3))[0], d.one(p[1], -1, None), d.one(p[2], 1)))
row(
    "piecewise",
    lambda d: call(
        x := d.x(1), [x < -1, x > 0.8], [np.sin, d.one(np.square, 2), *d.one([np.exp], [])]
    ),
)
row("nan_to_num", lambda d: call(d.x(), nan=2.0))
row("astype", lambda d: call(d.x(), np.float64), run=lambda x, dtype: x.astype(dtype))
row(
    "full_like",
    lambda d: call(x := d.x(), d.array(x.shape[-1:])),
    run=lambda a, v: np.full_like(a + v, v),
)

row(mg.sigmoid, lambda d: call(d.x()), reference=scipy.special.expit)
row(mg.softplus, lambda d: call(d.x()), reference=lambda a: np.logaddexp(a, 0))
row(mg.relu, lambda d: call(d.x()), reference=lambda a: a * (a > 0))
for name in ("softmax", "log_softmax"):
    row(
        getattr(mg, name),
        lambda d: call(x := d.x(empty=False), d.axes(x)),
        reference=getattr(scipy.special, name),
    )

# ------------------------------------------------------------------------- reductions and scans


def reduction(empty, **options):
    def draw(d):
        x = d.x(empty=empty)
        drawn = {name: d.one(*values) for name, values in options.items()}
        return call(x, axis=d.axes(x), keepdims=d.flag(), **drawn)

    return draw


def weighted(d):
    x = d.x(1, empty=False)
    axis = d.axes(x)
    named = () if axis is None else np.atleast_1d(axis).astype(int)
    shape = d.one(tuple(x.shape[i] for i in named) or x.shape, x.shape)
    return call(x, axis, d.one(d.array(shape, low=0.3), None), keepdims=d.flag())


def difference(d):
    x = d.x(1)
    axis = d.axis(x)
    return call(x, d.one(1, 2, 0), axis, d.one(x + 1, 0.5), *d.one([], [d.array(())]))


def integral(d):
    y = d.x(1)
    axis = d.axis(y)
    return call(y, d.one(d.array(y.shape[axis]), None, d.array(y.shape)), d.array(()), axis)


def slopes(d):
    f = d.array(d.one((4, 3), 5, (3, 4, 3)))
    axis = d.axis_or_none(f)
    sizes = f.shape if axis is None else [f.shape[axis]]
    each = [d.one(np.cumsum(d.array(n, low=0.5)), d.array(()), 0.5) for n in sizes]
    return call(f, *d.one(each, [], [0.7]), axis=axis, edge_order=d.one(2, 1))


def fit(d):
    x, y = np.linspace(-2, 2, 6) + d.array(6, 0, 0.2), d.array(d.one(6, (6, 2)))
    weights = d.one(d.array(6, low=0.5), None)
    return call(x, y, d.one(2, 0, 1), None, False, weights, d.one(True, False, "unscaled"))


row("sum prod nansum", reduction(empty=True))
row("mean nanmean nanmax nanmin max amax min amin ptp median", reduction(empty=False))
row("var std nanvar nanstd", reduction(empty=False, ddof=(0.5, 0)))
row("linalg.vector_norm", reduction(empty=False, ord=(3, 2, 1, np.inf, -np.inf, 0.5, -1, 0)))
row(
    mg.logsumexp,
    reduction(empty=False),
    reference=lambda a, **options: np.log(np.exp(a).sum(**options)),
)
row("quantile", reduction(empty=False, q=(0.3, [0.0, 0.55, 1.0])))
row("percentile", reduction(empty=False, q=(30, [10, 80])))
row("average", weighted)
row("cumsum cumprod", lambda d: call(x := d.x(), d.axis_or_none(x)))
if hasattr(np, "cumulative_sum"):
    row(
        "cumulative_sum cumulative_prod",
        lambda d: call(x := d.x(1), axis=d.axis(x), include_initial=not d.flag()),
    )
row("sort", lambda d: call(x := d.x(1), d.axis_or_none(x)))
row("diff", lambda d: call(x := d.x(1), d.int(1, 3), d.axis(x)))
row("diff", difference, "ends")
row("trapezoid", integral)
row("cov", lambda d: call(d.array((3, 4)), d.one(None, d.array((3, 4))), d.flag(), d.flag()))
row("cov", lambda d: call(d.array(4), d.one(d.array(4), None), d.flag(), ddof=2), "vectors")
row("corrcoef", lambda d: call(d.array(d.one((3, 4), 5)), rowvar=d.flag()))
row("interp", lambda d: call(d.x(), np.cumsum(d.array(4, 0.5, 1)) - 2, d.array(4), d.one(None, 3)))
row("linspace", lambda d: call(*d.broadcastable(2), d.one(4, 1, 0), d.flag(), axis=d.one(0, -1)))
row("logspace", lambda d: call(*d.broadcastable(2), 4, d.flag(), d.array((), low=0.5), axis=-1))
row("polyval", lambda d: call(d.x(1, 1), d.x()))
row("polyfit", fit)
row("vander", lambda d: call(d.x(1, 1), d.one(None, 4, 1, 0), d.flag()))
row("gradient", slopes)
row("partition", lambda d: call(x := d.array((3, 7)), d.one(1, -1, [0, 2]), d.axis_or_none(x)))
row("bincount", lambda d: call(d.rng.integers(0, 3, 5), d.array(5), d.one(4, 0)))

# ----------------------------------------------------------------------------------------- shapes


def joinable(d):
    x = d.x(1)
    axis = d.axis(x)
    shapes = [[n if i == axis % x.ndim else m for i, m in enumerate(x.shape)] for n in (2, 0, 1)]
    return [x, *map(d.array, shapes)], axis


def widths(d, x):
    return d.one([(d.int(1, 5), d.int(0, 2)) for _ in x.shape], 2, (0, 1))


def assignment(d):
    x = d.x()
    index = d.index(x)
    return call(x, index, d.array(d.shapes_within(np.shape(x[index]), 1)[0]))


def assigned(x, index, values):
    x = np.array(x)
    x[index] = values
    return x


def repetition(d):
    x = d.x()
    axis = d.axis_or_none(x)
    return call(x, d.one(2, d.rng.integers(0, 3, np.size(x, axis)).tolist(), 0), axis)


def taking(d):
    x = d.x(empty=False)
    axis, mode = d.axis_or_none(x), d.one("raise", "wrap", "clip")
    reach = np.size(x, axis) + (mode != "raise")
    return call(x, d.rng.integers(-reach, reach, d.shape(0, 2)), axis, mode=mode)


def taking_along(d):
    x = d.x(1, empty=False)
    axis = d.axis(x)
    shape = [5 if i == axis % x.ndim else d.one(n, 1) for i, n in enumerate(x.shape)]
    return call(x, d.rng.integers(0, x.shape[axis], shape), axis)


row("reshape", lambda d: call(x := d.x(), d.one(x.shape[::-1], x.size), order=d.one("C", "F")))
row("ravel", lambda d: call(d.x(), d.one("C", "F")))
row("expand_dims", lambda d: call(x := d.x(), d.one(d.axis(x, 1), (0, -1))))
row("squeeze", lambda d: call(d.x()[None, ..., None], d.one(None, 0, (0, -1))))
row("atleast_1d atleast_2d atleast_3d", lambda d: call(*[d.x() for _ in range(d.int(1, 2))]))
row("transpose", lambda d: call(x := d.x(), d.one(d.some_axes(x, x.ndim), None)))
row("transpose", lambda d: call(d.array((2, 3, 4)), (1, 2, 0)), "cycle")
row("swapaxes rollaxis", lambda d: call(x := d.x(1), d.axis(x), d.axis(x)))
row("moveaxis", lambda d: call(x := d.x(1), a := d.some_axes(x), d.some_axes(x, len(a))))
row("matrix_transpose linalg.matrix_transpose flipud fliplr", lambda d: call(d.x(2)))
row("broadcast_to", lambda d: call(d.array(d.shapes_within(s := d.shape(), 1)[0]), (2, *s)))
row("broadcast_arrays", lambda d: call(*d.broadcastable(3)))
row("meshgrid", lambda d: call(d.x(1, 1), d.x(0, 2), sparse=d.flag(), indexing=d.one("xy", "ij")))
row("flip", lambda d: call(x := d.x(), d.axes(x)))
row("rot90", lambda d: call(x := d.x(2), d.one(1, 2, -1, 0), d.some_axes(x, 2)))
row("roll", lambda d: call(x := d.x(), d.one(1, -2, 7), d.axis_or_none(x)))
row("roll", lambda d: call(x := d.x(2), (1, -1), d.some_axes(x, 2)), "several")
row(
    np.lib.stride_tricks.sliding_window_view,
    lambda d: call(d.array((4, 5)), *d.one((2, -1), ((3, 2),), ((2, 3), (1, 1)), (4, 0))),
)
row("tile", lambda d: call(d.x(), d.one(2, d.shape())))
row("repeat", repetition)
row("pad", lambda d: call(x := d.x(1), widths(d, x), constant_values=d.one(0, (1, 2))))
row(
    "pad",
    lambda d: call(
        x := d.x(1, 2, False), widths(d, x), d.one("reflect", "edge", "symmetric", "wrap")
    ),
    "copying",
)
row("concatenate", lambda d: call((p := joinable(d))[0], d.one(p[1], None)))
row("append", lambda d: call(*(p := joinable(d))[0][:2], d.one(p[1], None)))
row(
    "insert",
    lambda d: call(
        x := d.array((3, 3)),
        d.one(1, [0, 3, 0], np.s_[:3]),
        d.array(d.one(3, ())),
        d.axis_or_none(x),
    ),
)
row("stack", lambda d: call([x := d.x(), d.array(x.shape)], d.axis(x, 1)))
row("hstack vstack dstack column_stack", lambda d: call([x := d.x(), d.array(x.shape)]))
row("block", lambda d: call([[d.array((2, 2)), d.array((2, 1))], [d.array(2), d.array(())]]))
row("array_split", lambda d: call(x := d.x(1), d.one(3, [1, -1], [2, 1, 9]), d.axis(x)))
row("split", lambda d: call(d.array((4, 2)), d.one(2, [1]), d.int(-2, 1)))
row("hsplit vsplit dsplit", lambda d: call(d.array((2, 4, 2)), d.one(2, [1])))
if hasattr(np, "unstack"):
    row("unstack", lambda d: call(x := d.x(1, empty=False), axis=d.axis(x)))

row(operator.getitem, lambda d: call(x := d.x(), d.index(x)))
row(mg.replace, assignment, reference=assigned)
row("take", taking)
row("take_along_axis", taking_along)
row("compress", lambda d: call([True, False, True], x := d.array((3, 4)), d.axis_or_none(x)))
row(
    "delete", lambda d: call(x := d.array((3, 4)), d.one(1, [0, -1], np.s_[::2]), d.axis_or_none(x))
)
row("diagonal trace", lambda d: call(x := d.x(2), d.int(-3, 3), *d.some_axes(x, 2)))
row("linalg.diagonal linalg.trace", lambda d: call(d.x(2), offset=d.int(-1, 1)))
row("diag diagflat", lambda d: call(d.x(1, 2), d.int(-2, 2)))
row("tril triu", lambda d: call(d.x(1), d.int(-2, 2)))

# --------------------------------------------------------------------------------------- products


def factors(d, broadcast):
    k = d.one(3, 1, 0)
    left, right = d.shapes_within(d.shape(0, 2), 2) if broadcast else (d.shape(0, 1), d.shape(0, 1))
    return call(d.array(d.one((*left, 2, k), k)), d.array(d.one((*right, k, 4), (k, 2), k)))


def contraction(d):
    a = d.x()
    ours = d.some_axes(a)
    b = d.array((2, *[a.shape[i] for i in ours[::-1]]))
    if d.flag():
        return call(a, d.array((*a.shape[1:], 2)), max(a.ndim - 1, 0))
    return call(a, b, (ours, list(range(len(ours), 0, -1))))


def summation(d):
    """Up to three terms, with repeated labels, ellipses, broadcasting and an implicit output."""
    sizes = {"i": 2, "j": 3, "K": d.one(2, 1, 0)}
    terms, values = [], []
    for batch in d.shapes_within(d.one((), (2,), (3, 2)), d.one(2, 3, 1)):
        labels = [d.one(*"ijK") for _ in d.shape()]
        lengths = {c: d.one(n, n, n, 1) for c, n in sizes.items()}
        shape, at = [lengths[c] for c in labels], d.int(0, len(labels))
        if batch:
            labels[at:at], shape[at:at] = ["..."], batch
        terms.append("".join(labels))
        values.append(d.array(tuple(shape)))
    subscripts = ", ".join(terms)
    if d.flag():
        used = d.draw(st.permutations([c for c in sizes if c in subscripts]))
        subscripts += "->" + "".join(used[: d.int(0, 3)]) + "..."
    return call(subscripts, *values)


row("matmul linalg.matmul", lambda d: factors(d, broadcast=True))
row("dot", lambda d: factors(d, broadcast=False))
row("dot inner", lambda d: call(d.x(), d.array(())), "scalar")
row("inner", lambda d: call(x := d.x(1), d.array((*d.shape(0, 2), x.shape[-1]))))
row("vdot", lambda d: call(x := d.x(), d.array(x.shape[::-1])))
row(
    "vecdot linalg.vecdot",
    lambda d: call(d.array((3, 3)), d.array(d.one((3, 3), 3)), axis=d.one(0, -1)),
)
if hasattr(np, "matvec"):
    row("matvec", lambda d: call(d.array(d.one((2, 3), (4, 2, 3))), d.array(d.one(3, (4, 3)))))
    row("vecmat", lambda d: call(d.array(d.one(2, (4, 2))), d.array(d.one((2, 3), (4, 2, 3)))))
row("outer kron", lambda d: call(d.x(0, 2), d.x(0, 2)))
row("linalg.outer", lambda d: call(d.x(1, 1), d.x(1, 1)))
row("tensordot", contraction)
row("linalg.tensordot", lambda d: call(d.array((2, 3)), d.array((3, 2)), axes=1))
row("linalg.multi_dot", lambda d: call([d.array(d.one((2, 3), 3)), d.array((3, 4)), d.array(4)]))
row(
    "cross linalg.cross",
    lambda d: call(d.array((3, 3)), d.array(d.one((3, 3), 3)), axis=d.one(0, -1)),
)
row("convolve", lambda d: call(d.x(1, 1, False), d.x(0, 1, False), d.one("same", "full", "valid")))
row("correlate", lambda d: call(d.x(1, 1, False), d.array(4), d.one("same", "full", "valid")))
row("einsum", summation)
for subscripts in ("ij,jk->ik", "bij,bjk->kbi", "iji", "iij,k->kj", "i,j,ij", "ij,ij->i", "...j,j"):
    row(
        "einsum",
        lambda d, s=subscripts: call(
            s, *[d.array((3,) * len(t.replace("..", ""))) for t in s.split("->")[0].split(",")]
        ),
        subscripts,
    )
row(
    "einsum",
    lambda d: call(d.array((2, 3, 4)), [..., 30, 1], d.array(4), [1], *d.one([], [[30, ...]])),
    "sublists",
)

# --------------------------------------------------------------------------------- linear algebra


def system(d):
    a = d.square()
    return call(a, d.array(d.one((a.shape[-1], 2), a.shape[-1], (*a.shape[:-1], 1))))


def eigh_up_to_sign(a, UPLO):
    values, vectors = la.eigh(a, UPLO)
    return values, vectors[..., None, :] * vectors[..., None, :, :]


def svd_up_to_basis(a, full_matrices):
    """Products of matching singular vectors, and projections onto what completes them."""
    u, s, vh = la.svd(a, full_matrices)
    k, v = s.shape[-1], vh.mT
    pairs = u[..., None, :k] * v[..., None, :, :k]
    return s, pairs, u[..., k:] @ u[..., k:].mT, v[..., k:] @ v[..., k:].mT


MATRIX_NORMS = ("fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf)
row("linalg.solve", system)
row("linalg.inv linalg.det linalg.slogdet", lambda d: call(d.square()))
row("linalg.det", lambda d: call(d.matrices(5, 5)), "large")
row("linalg.matrix_power", lambda d: call(d.square(), d.one(3, -2, 6, 1, 0)))
row("linalg.pinv linalg.svdvals", lambda d: call(d.matrices()))
row("linalg.pinv", lambda d: call(d.matrices(2, 3)), "wide")
row("linalg.pinv", lambda d: call(d.matrices(), rtol=d.one(None, 1e-6)), "rtol")
row("linalg.pinv", lambda d: call(d.positive_definite(), hermitian=True), "hermitian")
row(
    "linalg.lstsq",
    lambda d: call(
        a := d.array(d.one((5, 2), (2, 4), (6, 1))), d.array((len(a), *d.one((), (2,))))
    ),
    run=lambda a, b: operator.itemgetter(0, 1, 3)(la.lstsq(a, b)),
)
row("linalg.qr", lambda d: call(d.matrices(), d.one("reduced", "r")))
row("linalg.cholesky", lambda d: call(d.positive_definite(up := d.flag()), upper=up))
row("linalg.eigvalsh", lambda d: call(d.positive_definite()))
row(
    "linalg.eigh",
    lambda d: call(d.positive_definite(up := d.flag()), "LU"[up]),
    run=eigh_up_to_sign,
)
row("linalg.svd", lambda d: call(d.matrices(), not d.flag()), run=svd_up_to_basis)
row("linalg.svd", lambda d: call(d.matrices(2, 3), not d.flag()), "wide", run=svd_up_to_basis)
row("linalg.matrix_norm", lambda d: call(d.matrices(), ord=d.one(*MATRIX_NORMS), keepdims=d.flag()))
row("linalg.norm", lambda d: call(d.x(), keepdims=d.flag()))
row("linalg.norm", lambda d: call(x := d.x(1, 3, False), d.one(None, 1, 3), d.axis(x)), "vectors")
for order in MATRIX_NORMS:
    row(
        "linalg.norm",
        lambda d, order=order: call(x := d.x(2, 3, False), order, d.some_axes(x, 2), d.flag()),
        str(order),
    )

# --------------------------------------------------------------------------- Fourier transforms

NORMS = (None, "ortho", "forward", "backward")


def one_axis(d):
    x = d.array(d.one((3, 4), 5, (2, 3, 2)))
    return call(x, d.one(None, 7, 2, 3, 8), d.axis(x), d.one(*NORMS))


def several_axes(d):
    x = d.array(d.one((3, 4), (2, 3, 3)))
    axes = d.some_axes(x, d.one(2, 1))
    sizes = [d.one(5, 2, -1, 4) for _ in axes]
    return call(x, norm=d.one(*NORMS), **d.one({"s": sizes, "axes": axes}, {"axes": axes}, {}))


row("fft.fft fft.ifft fft.rfft fft.irfft fft.hfft fft.ihfft", one_axis)
row(" ".join(f"fft.{kind}fft{n}" for kind in ("", "i", "r", "ir") for n in "2n"), several_axes)
row("fft.fftshift fft.ifftshift", lambda d: call(x := d.x(1), d.one(None, d.axis(x), [-1])))

# ------------------------------------------------------------------------------- ufuncs' methods

row(np.subtract.outer, lambda d: call(d.x(0, 2), d.x(0, 2)), "ufunc")
for ufunc in (np.add, np.multiply, np.maximum, np.minimum, np.logaddexp):
    row(ufunc.reduce, lambda d: call(d.x(1, empty=False)), ufunc.__name__)
for ufunc in (np.add, np.multiply, np.logaddexp, np.logaddexp2, np.maximum, np.minimum):
    row(ufunc.accumulate, lambda d: call(x := d.x(1), d.axis(x)), ufunc.__name__)
row(np.logaddexp.accumulate, lambda d: call(d.array(d.one(11, 6, 8))), "long")

# ------------------------------------------------------------------------------------------ SciPy


def scipy_row(names, draw, label=""):
    """Ours in minigrad.scipy against SciPy's own. A ufunc is the same function in both."""
    for name in names.split():
        ours, theirs = (operator.attrgetter(name)(package) for package in (mg.scipy, scipy))
        ROWS[f"scipy.{name}{label and '-'}{label}"] = Row(ours, draw, theirs, ours, False)


def special(names, draw, label=""):
    scipy_row(" ".join(f"special.{name}" for name in names.split()), draw, label)


def shape_parameter(d):
    return d.one(2.5, 1, 0.6)


def located(d, *shapes):
    """A point inside (0, 1) of the standard form, shape parameters, a location and a scale."""
    z, loc, scale = d.broadcastable(3, low=0.2, high=0.8)
    return call(np.array(loc + scale * z), *shapes, loc, scale)


def triangular(d):
    a = d.array((3, 3), -1, 1) + 3 * np.eye(3)
    return call(a, d.array(d.one(3, (3, 2))), d.one(0, "T"), d.flag(), d.flag())


def definite(d):
    a = d.array((3, 3))
    return a @ a.T + np.eye(3) + d.array((3, 3), 0, 0.1)  # its triangles differ


def weighted_exponentials(d):
    a, b = d.broadcastable(2, low=0.3) if d.flag() else (d.x(empty=False), None)
    if not (shape := np.broadcast(a, b)).size:
        return call(d.array(3), None, d.array(3), return_sign=True)
    return call(a, d.axis_or_none(np.empty(shape.shape)), b, d.flag())


special(
    """erf erfc erfcx ndtr log_ndtr expit log_expit expm1 exp2 exp10 cbrt expi j0 j1 i0 i1 i0e
    i1e""",
    lambda d: call(d.x()),
)
special(
    "gammaln loggamma gamma rgamma psi log1p exp1 entr y0 y1 k0 k1", lambda d: call(d.x(low=0.3))
)
special("gammaln gamma psi", lambda d: call(d.x(low=-1.8, high=-1.2)), "negative")
special("erfcx", lambda d: call(d.x(low=25, high=35)), "far")
special("erfinv erfcinv ndtri logit", lambda d: call(d.x(low=0.1, high=0.9)))
PAIRS = "beta betaln xlogy xlog1py kl_div rel_entr huber pseudo_huber"
special(PAIRS, lambda d: call(*d.broadcastable(2, low=0.3)))
special(PAIRS, lambda d: call(*d.one(list, reversed)([d.x(low=0.3), d.one(0.7, 2)])), "number")
special(
    "gammainc gammaincc stdtr jv yv iv kv ive", lambda d: call(shape_parameter(d), d.x(low=0.5))
)
special("yn polygamma", lambda d: call(d.one(1, 0, 3), d.x(low=0.8)))
special("betainc", lambda d: call(shape_parameter(d), 1.5, d.x(low=0.1, high=0.9)))
special("multigammaln", lambda d: call(d.x(low=1.3), d.one(3, 1)))
special("softmax log_softmax", lambda d: call(x := d.x(1, empty=False), d.axis_or_none(x)))
special("logsumexp", weighted_exponentials)

scipy_row("linalg.solve_triangular", triangular)
scipy_row("linalg.cholesky", lambda d: call(definite(d), d.flag()))
scipy_row("linalg.cho_solve", lambda d: call((definite(d), d.flag()), d.array(d.one(3, (3, 2)))))
scipy_row(
    "linalg.solve",
    lambda d: call(definite(d), d.array(3), d.flag(), assume_a=d.one("pos", "sym", "gen")),
)
scipy_row("linalg.inv linalg.det", lambda d: call(definite(d)))
scipy_row("linalg.expm", lambda d: call(d.array(d.one((3, 3), (2, 2, 2), (1, 1)))))

scipy_row(
    "stats.norm.logpdf stats.norm.pdf stats.norm.cdf stats.norm.logcdf stats.norm.sf "
    "stats.norm.logsf",
    located,
)
for family, count in {"t": 1, "gamma": 1, "chi2": 1, "beta": 2}.items():
    scipy_row(
        f"stats.{family}.logpdf",
        lambda d, n=count: located(d, *[d.array((), low=0.5) for _ in range(n)]),
    )
    scipy_row(f"stats.{family}.cdf", lambda d, n=count: located(d, *[shape_parameter(d)] * n))
scipy_row("stats.t.logcdf", lambda d: located(d, shape_parameter(d)))
scipy_row(
    "stats.poisson.logpmf stats.poisson.pmf stats.poisson.cdf",
    lambda d: call(d.rng.integers(0, 5, (mu := d.x(low=0.3)).shape), mu),
)
scipy_row(
    "stats.dirichlet.logpdf",
    lambda d: call(d.array(d.one((2, 4), 2), 0.1, 0.4), d.array(3, low=0.5)),
)
scipy_row(
    "stats.multivariate_normal.logpdf",
    lambda d: call(
        d.array(d.one((2, 3), 3, (2, 1, 3))),
        d.array(3),
        d.one(definite(d), d.array(3, low=0.5), d.array((), low=0.5)),
    ),
)
scipy_row("stats.multivariate_normal.entropy", lambda d: call(None, definite(d)))

SPARSE = scipy.sparse.csr_array([[0, 2.0, 0], [1, 0, 0], [0, 3, 4], [0, 0, 0]])
row(
    "matmul",
    lambda d: call(d.array(d.one((3, 3), 3))),
    "sparse",
    reference=lambda x: (SPARSE @ x, x @ SPARSE.T),
    run=lambda x: (matmul(SPARSE, x), matmul(x, SPARSE.T)),
)

# ------------------------------------------------------------------------------------ no gradient

row(
    """isfinite isinf isnan signbit logical_not all any count_nonzero isposinf isneginf isreal
    iscomplex isrealobj iscomplexobj argmax argmin argsort nonzero flatnonzero argwhere
    shape ndim size result_type sign floor ceil rint trunc round around""",
    lambda d: call(d.x(1, empty=False)),
    constant=True,
)
row(
    """equal not_equal less less_equal greater greater_equal isclose allclose array_equal
    logical_and logical_or logical_xor floor_divide isin""",
    lambda d: call(*d.broadcastable(2)),
    constant=True,
)
row(
    "nanargmax nanargmin fix imag angle min_scalar_type",
    lambda d: call(d.x(1, empty=False)),
    constant=True,
)
row(
    "linalg.matrix_rank diag_indices_from tril_indices_from triu_indices_from lexsort",
    lambda d: call(d.array((3, 3))),
    constant=True,
)
row("array_equiv shares_memory may_share_memory", lambda d: call(d.x(), d.x()), constant=True)
row(scipy.special.gammasgn, lambda d: call(d.x()), constant=True)
row("can_cast", lambda d: call(d.x(1), np.float32), constant=True)
for name, run in {
    "ix_": lambda i: np.ix_(i, i),
    "unravel_index": lambda i: np.unravel_index(i, (2, 2)),
    "ravel_multi_index": lambda i: np.ravel_multi_index((i, i), (2, 2)),
}.items():
    row(
        name, lambda d: call(d.x(1, 1, low=0)), run=lambda x, f=run: f(x.astype(int)), constant=True
    )
row("searchsorted", lambda d: call(np.sort(d.array(4)), d.x()), constant=True)
row("digitize", lambda d: call(d.x(), np.sort(d.array(4))), constant=True)
row("argpartition", lambda d: call(d.array(4), 2), constant=True)
row("empty_like", lambda d: call(d.x()), run=lambda x: np.empty_like(x).shape, constant=True)
row("invert", lambda d: call(d.x()), run=lambda x: ~x.astype(int), constant=True)
for ufunc in (
    np.bitwise_and,
    np.bitwise_or,
    np.bitwise_xor,
    np.left_shift,
    np.right_shift,
    np.gcd,
    np.lcm,
):
    row(ufunc, lambda d: call(d.x()), run=lambda x, f=ufunc: f(x.astype(int), 3), constant=True)

# --------------------------------------------------------------------------------- complex values


def changed(value, change):
    """`value`, with `change` applied to each array or tensor of floats in it."""
    if isinstance(value, list | tuple):
        return type(value)(changed(item, change) for item in value)
    is_array = hasattr(value, "dtype") and not isinstance(value, type | np.float32)
    return change(value) if is_array and value.dtype.kind == "f" else value


def complex_of(x):
    """Off the real axis, where the branch cuts lie, and curved, so that both parts matter."""
    z = x + 0.2j * (1.5 + np.sin(3 * x))
    return z if z.ndim else z[...]


def between_reals(function, which):
    """`function`, with the float arrays that `which` picks by number made complex, and the real
    and imaginary parts as its results."""

    def run(*args, **kwargs):
        numbers = itertools.count()
        args = changed(args, lambda x: complex_of(x) if which(next(numbers)) else x)
        return [(z.real, z.imag) for z in leaves(function(*args, **kwargs))]

    return run


def add_complex_rows():
    """Each op that takes complex values gets its rows again: with all arguments complex, and if it
    combines several, with only the first. A transform of real values has just its result split."""
    for name, old in list(ROWS.items()):
        variants = {"complex": lambda n: True}
        if re.match(r"fft.(rfft|ihfft)", name):
            variants = {}
        if re.match(r"(add|subtract|multiply|divide|power|matmul|einsum|linalg.solve)$", name):
            variants |= {"complex-first": lambda n: n == 0, "complex-rest": lambda n: n > 0}
        if name.startswith("fft."):
            del ROWS[name]
            variants["real"] = lambda n: False
        admitted = old.function in ADMITTED | {mg.replace}
        if admitted and (not old.constant or name in ("imag", "angle")) and name != "astype":
            for label, which in variants.items():
                reference, run = (between_reals(f, which) for f in (old.reference, old.run))
                ROWS[f"{name}-{label}"] = Row(old.function, old.draw, reference, run, False)


add_complex_rows()
row(
    "astype",
    lambda d: call(d.x()),
    "complex",
    run=lambda x: np.exp(1j * complex_of(x.astype(complex)).astype(complex)).real,
)

"""Operators, methods, lists, writes and devices, and the errors for what is not supported."""

import operator
import tracemalloc

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad.core import IMPLEMENTATIONS

A = np.array([[0.5, 1.5], [2.0, 3.0]])


def tracked(values=A, **options):
    return mg.tensor(values, requires_grad=True, **options)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "mod", "pow", "matmul"])
@pytest.mark.parametrize("other", [A.T, A.T.tolist(), tuple(A[0]), np.float32(2), 2, True])
def test_an_operator_with_anything_on_either_side_is_one_tracked_tensor(name, other):
    if name == "matmul" and np.isscalar(other):
        with pytest.raises(ValueError, match="matmul cannot multiply"):
            tracked() @ other
        return
    op = getattr(operator, name)
    for result, expected in (
        (op(tracked(), other), op(A, other)),
        (op(other, tracked()), op(other, A)),
    ):
        assert result.requires_grad
        assert_allclose(result.numpy(), expected, strict=True)
    assert mg.gradcheck(lambda x: op(other, x) + op(x, other), A + 0.13)


@pytest.mark.parametrize(
    "code",
    """-x; +x; abs(x); x.T; x.mT; x.real; x.conj(); x // 2; x > 1; 1 >= x; x == 2; x != 2; 2 in x
    x.reshape(4, 1); x.reshape((4,)); x.transpose(1, 0); x.flatten("F"); x.ravel(); x.copy()
    x[None].squeeze(0); x.swapaxes(0, 1); x.clip(1); x.clip(max=1); x.dot(x); x.round(); x.all()
    x.sum(0); x.sum(dtype="f4"); x.mean(1); x.var(ddof=1); x.std(); x.max(0); x.min(); x.prod(1)
    x.cumsum(); x.cumprod(0); x.trace(); x.diagonal(); x.repeat(2, 0); x.take([0, 3]); x.any()
    x.argmax(); x.argmin(1); x.argsort(); x.nonzero()[0]; x.astype(int); x.astype(int).mean()
    x[[]]; x[range(1)]; x[x[:, 0].astype(int) % 2]; x[[True, False]]; np.where(x)[1]; sum(x)
    round(x[0, 1]); np.nanmin(x.astype(int)); np.nan_to_num(x.astype(int)); np.diff(x.astype(bool))
    np.where(True, x, 0); np.where([1, 0], x, [7, 8]); np.append(x, 1); np.hstack([x[0], 1, [2]])
    np.linalg.solve(x, [1, 2]); np.outer([1, 2], x); np.full_like(x, 3); np.take(x, [True])
    np.concatenate([x, x], dtype="f4"); np.linalg.norm(x.astype(int)); np.diag(x[0], 1)""".replace(
        "\n    ", "; "
    ).split("; "),
)
def test_an_expression_means_what_it_does_in_numpy(code):
    assert_allclose(
        mg.raw(eval(code, {"np": np, "x": tracked()})),
        eval(code, {"np": np, "x": A}),
        1e-14,
        strict=True,
    )


def test_lists_may_hold_tensors_beside_numbers(device):
    x = tracked([1, 2], dtype=np.float32)
    y = x * [x[1], 3] + np.stack([x[0], 5])
    y.sum().backward()
    assert (y.dtype, y.tolist(), x.grad.tolist()) == (np.float32, [3, 11], [3, 4])


def test_float32_stays_float32_beside_numpy_scalars_as_options():
    x = tracked(dtype=np.float32)
    assert (
        x.var(ddof=np.float64(1)).dtype == np.linalg.norm(x[0], np.float64(3)).dtype == np.float32
    )


def test_an_index_may_change_after_it_is_used():
    x, nested, array, tensor = tracked([1.0, 2.0]), [[0]], np.array([0]), mg.tensor([0])
    y = x[nested] + x[array] + x[tensor]
    nested[0][0] = array[0] = tensor[0] = 1
    y.sum().backward()
    assert x.grad.tolist() == [3, 0]


def test_replace_leaves_its_input_alone_and_takes_plain_arrays():
    zeros, x = np.zeros(3, np.float32), tracked([1.0, 2.0])
    y = mg.replace(zeros, [0, 0], x)
    y.sum().backward()
    assert (y.dtype, y.tolist(), x.grad.tolist()) == (np.float32, [2, 0, 0], [0, 1])
    assert_array_equal(mg.replace(zeros, np.s_[1:], 4), np.float32([0, 4, 4]), strict=True)
    assert not zeros.any()


def test_writes_where_no_gradient_is_at_stake():
    x = same = mg.tensor([1.0, 2.0])
    x[0] = 3
    x += [1, 1]
    x **= 2
    np.negative(x, out=x)
    x.flatten()[0] = 0
    assert same.tolist() == [-16, -9]


def test_adding_a_tracked_value_rebinds_the_name():
    x, total = tracked(2.0), mg.tensor(1.0)
    total += x
    total *= x
    total.backward()
    assert x.grad.item() == 5


def test_adding_a_tracked_value_keeps_the_shape_and_dtype_as_numpy_does():
    x, total = tracked(), mg.zeros((2, 2))
    total += x
    total.sum().backward()
    assert (total.dtype, x.grad.dtype, x.grad.tolist()) == (np.float32, np.float64, [[1, 1]] * 2)
    row = x[0]
    with pytest.raises(ValueError, match="does not fit"):
        row += x
    number = x[0, 0]
    number += x
    assert number.shape == (2, 2)


def test_gradients_cross_devices_and_dtypes(gpu):
    x = tracked(device="cpu")
    (x.to("gpu").astype(np.float32) * 2).sum().backward()
    assert (x.grad.device, x.grad.dtype, x.grad.tolist()) == ("cpu", np.float64, [[2, 2], [2, 2]])


@pytest.mark.parametrize(
    "f",
    [
        np.add,
        np.matmul,
        np.linalg.solve,
        np.greater,
        lambda a, b: np.stack([a, b]),
        lambda a, b: np.where(b > 1, a, b),
        lambda a, b: np.einsum("ij,jk", a, b),
        lambda a, b: mg.replace(a, 0, b[0]),
    ],
)
def test_mixed_devices_are_an_error(gpu, f):
    with pytest.raises(mg.DeviceError, match=r"\.to\(device\)"):
        f(tracked(), tracked(device="cpu"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (np.unwrap, r"np\.unwrap.*implements\(np\.unwrap\)"),
        (np.linalg.eig, r"np\.linalg\.eig.*primitive"),
        (np.spacing, r"np\.spacing"),
        (scipy.special.spence, r"differentiate (scipy\S*)?spence"),
        (np.subtract.reduce, r"np\.subtract\.reduce"),
        (lambda x: np.sum(x, where=A > 1), r"np\.sum on tensors.*where"),
        (lambda x: np.exp(x, where=A > 1), r"np\.exp on tensors.*where"),
        (lambda x: np.pad(x, 1, "mean"), "mode='mean'"),
        (lambda x: np.pad(x, 1, constant_values=x[0, 0]), "constant_values"),
        (lambda x: np.quantile(x, x[0, 0]), "a tracked q"),
        (lambda x: np.linalg.qr(x, "complete"), "mode='complete'"),
        (lambda x: np.round(x, out=x), "under no_grad"),
        (np.asarray, "would lose its gradient"),
        (lambda x: np.array([x[0, 0], x[1, 1]]), "np.stack"),
        (lambda x: np.sum([x, x]), "np.stack"),
        (lambda x: operator.iadd(A.copy(), x), r"array = array \+ x"),
        (lambda x: operator.iadd(x, 1), "under no_grad"),
        (lambda x: mg.replace(np.arange(2), 0, x[0, 0]), "would lose the gradient"),
    ],
)
def test_a_gradient_is_never_lost_in_silence(call, message):
    with pytest.raises((TypeError, RuntimeError), match=message):
        call(tracked())


@pytest.mark.parametrize(
    "code",
    """np.einsum("ij,j", x, np.ones(3)); np.einsum("ii", x[:1]); np.einsum("i", x)
    np.einsum("ij->k", x); np.einsum(x, [0, 52]); np.tensordot(x, np.ones(4), 1); np.split(x, 3)
    np.vecdot(x, np.ones(1)); np.diff(x, -1); np.diag(x[None]); np.linalg.norm(x, 3)
    np.linalg.norm(x[0], "fro"); np.linalg.norm(x[None], 2); np.linalg.cholesky(-x); x.sum(2)
    np.linalg.eigh(x[:1]); np.linalg.eigh(x, "X"); np.linalg.inv(x * 0); np.quantile(x, 2)
    np.linalg.matrix_power(x[0], 1); np.convolve(x, x); np.convolve(x[0], x[0], "x")
    np.cov(x[None]); np.cross(x[0, :1], x[0]); np.average(x, 0, [1]); np.ravel(x, "X")
    np.block([[x], x]); np.correlate(x, x); np.linalg.qr(x[0])
    np.take(x, 0, mode="x"); np.take_along_axis(x, np.array([0]), 0); np.interp(x, [0, 1], [0])
    np.select([x > 0], [x, x]); np.where(x > 0, x); np.pad(x, -1); np.repeat(x, -1)""".replace(
        "\n    ", "; "
    ).split("; "),
)
def test_what_numpy_refuses_is_refused(code):
    for x in (A, tracked()):
        with pytest.raises(ValueError):
            eval(code, {"np": np, "x": x})


def test_a_missing_function_can_be_added(monkeypatch):
    monkeypatch.setitem(IMPLEMENTATIONS, scipy.special.dawsn, None)  # so that it is removed again
    dawson = mg.implements(scipy.special.dawsn)(mg.primitive(scipy.special.dawsn))
    dawson.vjp(lambda g, out, a: g * (1 - 2 * a * out))
    assert mg.gradcheck(scipy.special.dawsn, A)


def test_backward_through_slices_allocates_in_proportion_to_their_number():
    """If each slice made a gradient of full size, there would be T of them."""
    x = tracked(np.ones((400, 100)))
    y = sum(np.tanh(row) for row in x).sum()
    tracemalloc.start()
    slope = mg.gradients(y, [x], create_graph=True)  # so that every array of the pass is kept
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_allclose(slope[0].numpy(), np.cosh(1) ** -2)
    assert peak < 15 * x.data.nbytes


def test_common_ops_read_nothing_back_from_the_gpu(transfers):
    x = tracked()
    y = np.einsum("ij,jk", np.sort(x), np.tile(np.tril(x), 2)).cumprod(1) * np.diag(x).max()
    y = mg.replace(np.pad(y, 1, "edge"), np.s_[0], np.median(x)).clip(0, 5).take([0, 0], 1)
    (np.linalg.norm(y) + y.std() + mg.logsumexp(y) + np.linalg.det(x)).backward()
    if transfers.counted:
        assert transfers.to_host == 0


def test_a_tracked_tensor_can_be_printed_and_stored_by_numpy(tmp_path):
    for function in (np.array2string, np.array_repr, np.array_str, np.common_type):
        assert function(tracked()) == function(A)
    for write, read in ((np.save, np.load), (np.savetxt, np.loadtxt)):
        write(tmp_path / "a.npy", tracked())
        assert_array_equal(read(tmp_path / "a.npy"), A)
    for write in (np.savez, np.savez_compressed):
        write(tmp_path / "a.npz", a=tracked())
        with np.load(tmp_path / "a.npz") as stored:
            assert_array_equal(stored["a"], A)


def test_einsum_of_a_scalar_is_a_copy():
    x = tracked(1.0)
    assert not np.shares_memory(np.einsum("...", x), x)


def test_a_diagonal_is_a_view_that_only_einsum_may_write():
    def f(x):
        y = x * 1
        seen, windows = np.diagonal(y), np.lib.stride_tricks.sliding_window_view(y.ravel(), 2)
        np.einsum("ii->i", y)[:] *= x[0, 1]
        return seen @ seen + windows.prod(axis=1).sum()

    assert mg.value_and_grad(f)(A)[0] == f(A)
    assert mg.gradcheck(f, A)
    with pytest.raises(ValueError, match="read-only"):
        np.diagonal(tracked() * 1)[0] = 0

"""The graph and the backward pass. Each op's own derivative is tested in ops/."""

import copy
import gc
import inspect
import pickle
import runpy
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad import optim
from minigrad.arrays.numerics import sum_over
from minigrad.core import hooks


def leaf(values, **options):
    return mg.tensor(values, requires_grad=True, **options)


def test_a_reused_value_gets_every_contribution(device):
    x = leaf(2.0)
    h = 3 * x
    (h * h + h).backward()
    assert x.grad.item() == 39


def test_gradients_accumulate_over_backward_passes():
    x = leaf([1.0, 2.0])
    (x * x).sum().backward()
    first = x.grad
    x.sum().backward()
    assert_array_equal(x.grad.numpy(), [3, 5])
    assert_array_equal(first.numpy(), [2, 4])


def test_only_leaves_keep_a_gradient():
    x, constant = leaf([1.0]), mg.tensor([2.0])
    h = x * constant
    h.sum().backward()
    assert h.grad is None
    assert constant.grad is None


def test_second_backward_is_an_error_that_changes_nothing():
    x = leaf(1.0)
    y = 3 * (2 * x)
    y.backward()
    with pytest.raises(RuntimeError, match="retain_graph"):
        y.backward()
    with pytest.raises(RuntimeError, match="retain_graph"):
        (y + x).backward()
    with pytest.raises(RuntimeError, match="retain_graph"):
        mg.gradients(y, [x])
    assert x.grad.item() == 6


def test_retain_graph_allows_a_second_backward():
    x = leaf(1.0)
    y = 3 * (2 * x)
    y.backward(retain_graph=True)
    y.backward()
    assert x.grad.item() == 12


def test_a_deep_graph_is_walked_and_dropped_without_recursion():
    x = leaf(0.0)
    for differentiate in (False, True):
        y = x
        for _ in range(100_000):
            y = y + 1
        if differentiate:
            y.backward()
        del y
    assert x.grad.item() == 1


@pytest.mark.parametrize("mode", ["dropped", "backward", "second order"])
def test_arrays_are_freed_without_the_garbage_collector(mode):
    gc.disable()
    try:
        x = leaf(np.ones(3))
        h = np.exp(x)
        y = (h * h)[1:].sum()
        if mode == "backward":
            y.backward()
        if mode == "second order":
            y.backward(create_graph=True)
            x.grad.sum().backward()
        watched = [weakref.ref(x.data), weakref.ref(h.data)]
        del x, h, y
        assert [ref() for ref in watched] == [None, None]
    finally:
        gc.enable()


def test_backward_frees_saved_arrays_while_the_output_lives():
    x = leaf(np.ones(3))
    h = np.exp(x)
    y, watched = (h * h).sum(), weakref.ref(h.data)
    del h
    y.backward()
    assert watched() is None


def test_any_order():
    x = leaf(0.7)
    y = np.sin(x) * x
    for _ in range(4):
        (y,) = mg.gradients(y, [x], create_graph=True)
    assert_allclose(y.item(), 0.7 * np.sin(0.7) - 4 * np.cos(0.7))


def test_gradients_of_inner_and_unused_values():
    x, unused = leaf(2.0), leaf([1.0, 1.0])
    h = x * x
    dh, dx, zero = mg.gradients(h * x, [h, x, unused])
    assert (dh.item(), dx.item(), zero.tolist()) == (2, 12, [0, 0])
    assert x.grad is None


def test_rules_of_unwanted_arguments_are_not_called():
    product = mg.primitive(lambda a, b: a * b)
    product.vjp(lambda g, out, a, b: g * b)
    a, b = leaf(2.0), leaf(5.0)
    assert mg.gradients(product(a, b), [a])[0].item() == 5
    with pytest.raises(NotImplementedError, match=r"vjp\(1\)"):
        product(a, b).backward()


def test_a_gradient_has_its_tensors_shape_and_dtype(device):
    a, b = leaf([[1], [2]], dtype=np.float32), leaf([[1, 2, 3]], dtype=np.float64)
    (a * b).sum().backward()
    assert (a.grad.tolist(), a.grad.dtype) == ([[6], [6]], np.float32)
    assert (b.grad.tolist(), b.grad.dtype) == ([[3, 3, 3]], np.float64)


@pytest.mark.parametrize("create_graph", [False, True])
def test_gradients_share_no_memory(create_graph):
    a, b, weights = leaf(np.ones(3)), leaf(np.ones(3)), np.arange(3.0)
    (a + b).backward(weights, create_graph=create_graph)
    a.grad.edit()[:] = 9
    assert b.grad.tolist() == weights.tolist() == [0, 1, 2]


def test_a_non_scalar_needs_weights():
    y = leaf([1.0, 2.0]) * 2
    with pytest.raises(ValueError, match="scalar"):
        y.backward()
    with pytest.raises(ValueError, match="shape"):
        y.backward(np.ones(3))


def test_slicing_every_step_makes_one_array_of_full_size():
    x = leaf(np.ones((200, 500)))
    total = sum(x[t].sum() for t in range(200))
    tracemalloc.start()
    total.backward()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_array_equal(x.grad.numpy(), 1)
    assert peak < 1.5 * x.data.nbytes


def test_an_unused_branch_hides_no_real_infinity_and_no_second_derivative():
    x = leaf([0.0, 0.0])
    np.where(np.array([True, False]), np.sqrt(x), 0).sum().backward()
    assert x.grad.tolist() == [np.inf, 0]
    x = leaf([0.0])
    (slope,) = mg.gradients(np.where(x < 1, np.sin(x) ** 2, 0).sum(), [x], create_graph=True)
    assert mg.gradients(slope.sum(), [x])[0].item() == 2


class TestStaleValues:
    def test_an_optimiser_step(self, device):
        w = leaf([1.0, 2.0])
        (w * w).sum().backward()
        loss = (w * w).sum()
        optim.SGD([w], lr=0.1).step()
        with pytest.raises(RuntimeError, match="changed in place"):
            loss.backward()

    @pytest.mark.parametrize("through", [lambda x: x, lambda x: x[1:], lambda x: x.detach().T])
    def test_an_assignment_even_through_a_view(self, through):
        w, x = leaf([1.0, 2.0]), mg.tensor([3.0, 4.0])
        loss = (w * x).sum()
        through(x)[0] = 100
        with pytest.raises(RuntimeError, match="changed in place"):
            loss.backward()

    def test_a_write_into_a_result(self):
        y = np.exp(leaf([1.0]))
        y.detach()[0] = 0
        with pytest.raises(RuntimeError, match="changed in place"):
            y.backward()

    @pytest.mark.parametrize("size", [2, 2000])
    def test_a_plain_array_gives_the_original_gradient(self, size):
        w, x, index = leaf(np.ones(size)), np.full(size, 3.0), np.array([0])
        loss = (w * x).sum() + w[index].sum()
        x[:], index[0] = 5, 1
        loss = loss + (w * x).sum()
        x[:] = 100
        loss.backward()
        assert w.grad.tolist()[:2] == [9, 8]

    def test_a_plain_array_used_in_a_loop_is_copied_once(self):
        matrix, h = np.eye(100), leaf(np.ones((1, 100)))
        tracemalloc.start()
        for _ in range(100):
            h = h @ matrix
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert held < 5 * matrix.nbytes

    def test_an_unrelated_write_is_harmless(self):
        w, other = leaf([1.0]), mg.tensor([0.0])
        loss = (w * w).sum()
        other[0] = 1
        loss.backward()
        assert w.grad.item() == 2


@pytest.mark.parametrize(
    ("lose", "way_out"),
    [
        (np.asarray, "numpy"),
        (lambda x: np.array([x, x]), "np.stack"),
        (mg.tensor, "detach"),
        (lambda x: x.__setitem__(0, 1.0), "no_grad"),
        (lambda x: x[:1].__setitem__(0, 1.0), "no_grad"),
        (lambda x: x.__iadd__(1), "no_grad"),
        (lambda x: np.zeros(2).__iadd__(x), "array = array"),
        (lambda x: mg.primitive(lambda a, scale: a * scale)(x, scale=x), "by position"),
        (lambda x: mg.primitive(lambda a: a * x)(x), "among its arguments"),
        (lambda x: mg.primitive(lambda a: a > 0)(x), "needs floats"),
        (lambda x: pickle.dumps(x * 2), "detach"),
    ],
)
def test_a_gradient_is_never_lost_in_silence(lose, way_out):
    with pytest.raises((TypeError, RuntimeError), match=way_out):
        lose(leaf([1.0, 2.0]))


def test_a_scalar_can_be_read_but_not_assigned_into_an_array():
    x, array = leaf(2.0), np.zeros(2)
    array[0] = x.item()
    with pytest.raises((TypeError, ValueError)) as caught:  # NumPy wraps our error in its own
        array[1] = x
    assert "np.stack" in str(caught.value.__cause__ or caught.value)
    assert array.tolist() == [2, 0]


def test_an_idle_relu_passes_no_infinity(device):
    x = leaf([-1.0, 4.0])
    with np.errstate(divide="ignore"):
        np.sqrt(mg.relu(x)).sum().backward()
    assert x.grad.tolist() == [0, 0.25]


def test_integers_cannot_require_a_gradient():
    with pytest.raises(TypeError, match="dtype=float"):
        leaf([1, 2])


def test_a_rule_of_the_wrong_shape_is_named():
    @mg.primitive
    def double(a):
        return 2 * a

    double.vjp(lambda g, out, a: g.T)
    with pytest.raises(ValueError, match=r"double gave shape \(3, 2\)"):
        double(leaf(np.ones((2, 3)))).sum().backward()


def test_a_custom_rule_replaces_the_true_derivative(device):
    @mg.primitive
    def hard(a):
        return (a > 0).astype(a.dtype)

    @hard.vjp
    def _(g, out, a):
        return g

    x = leaf([-1.0, 2.0])
    y = hard(x)
    (3 * y).sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([0, 1], [3, 3])


def test_no_grad_is_local_to_its_thread():
    x, seen = leaf(1.0), []
    with mg.no_grad():
        thread = threading.Thread(target=lambda: seen.append((x * 2).requires_grad))
        thread.start()
        thread.join()
        seen.append((x * 2).requires_grad)
    assert [*seen, (x * 2).requires_grad] == [True, False, True]


def test_a_hand_written_update_keeps_the_leaf():
    w = original = leaf([1.0])
    (w * w).sum().backward()
    with mg.no_grad():
        w -= 0.25 * w.grad
    assert w is original
    assert (w.item(), w.requires_grad) == (0.5, True)


def test_a_copy_is_a_leaf_of_its_own():
    x = leaf([1.0])
    twin = copy.deepcopy(x)
    (2 * twin).sum().backward()
    assert (x.grad, twin.grad.item()) == (None, 2)


def test_gradients_cross_devices(gpu):
    x = leaf([1.0, 2.0], device="cpu")
    (x.to("gpu") ** 2).sum().backward()
    assert (x.grad.device, x.grad.tolist()) == ("cpu", [2, 4])


@pytest.mark.parametrize("other", [np.ones(2), mg.tensor(np.ones(2), device="cpu")])
def test_mixing_devices_names_the_way_out(gpu, other):
    with pytest.raises(mg.DeviceError, match=r"\.to\(device\)"):
        leaf([1.0, 2.0]) * other


@pytest.mark.parametrize("ufunc", [np.add, np.subtract, np.multiply, np.divide])
def test_arithmetic_with_a_number_gives_numpys_bits(ufunc):
    for number in (0.1, 3, 0.0, -0.0, np.inf):
        for dtype in (np.float32, np.float64, np.float16):  # each needs its own rounding of 0.1
            values = np.array([-0.0, 1.7], dtype)
            x = mg.tensor(values, requires_grad=True)
            with np.errstate(all="ignore"):
                assert ufunc(x, number).numpy().tobytes() == ufunc(values, number).tobytes()
                assert ufunc(number, x).numpy().tobytes() == ufunc(number, values).tobytes()


def test_the_plain_bodies_of_the_hooks_are_enough_to_differentiate(monkeypatch):
    for name, body in runpy.run_path(hooks.__file__).items():
        if inspect.isfunction(body) and not name.startswith("_"):
            assert getattr(hooks, name).__module__ != hooks.__name__  # no hook is without a guard
            monkeypatch.setattr(hooks, name, body)
    a, x = np.array([[1.0, 2.0], [3.0, -4.0]]), leaf([0.3, -0.2])

    (np.sum(np.sin(a @ x)) + x[0] * x[1]).backward()
    assert_allclose(x.grad.numpy(), a.T @ np.cos(a @ [0.3, -0.2]) + [-0.2, 0.3])
    (weighted,) = mg.gradients(x * x, x, gradient=[1.0, 10.0])
    assert_allclose(weighted.numpy(), [0.6, -4])
    assert mg.grad(mg.grad(lambda t: t**3))(2.0) == 12

    with np.errstate(all="ignore"):  # and the guards really are off
        assert np.isnan(mg.grad(lambda t: np.where(t > 0, np.sqrt(t), 0))(-1.0))


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("axis", [None, (), 0, 1, -1, (0, 1), (0, 2)])
def test_the_quick_sum_over_short_rows_is_numpys(axis, keepdims):
    a = np.random.default_rng(0).normal(size=(30, 20, 3))
    for array in (a, a.swapaxes(0, 1)):
        expected = array.sum(axis, keepdims=keepdims)
        assert_allclose(sum_over(array, axis, keepdims), expected, atol=1e-12, strict=True)


@pytest.mark.parametrize("n", range(2, 19))
def test_the_slope_of_a_whole_power(n):
    x = np.array([-1.5, 0.0, 0.7])
    assert_allclose(mg.grad(lambda x: np.sum(x**n))(x), n * x ** (n - 1))


def test_an_ignored_row_spreads_no_nan_through_a_matrix_times_a_vector(device):
    a = mg.tensor([[1.0, 2.0], [np.nan, 3.0]])
    for product in (lambda x: a @ x, lambda x: x @ a.T):
        x = leaf([1.0, 1.0])
        product(x)[0].backward()
        assert_array_equal(x.grad.numpy(), [1, 2])


def test_only_an_index_of_computed_values_needs_the_nan_guard():
    x = np.array([4.0, -1.0])
    with np.errstate(invalid="ignore"):
        for f in (lambda x: np.sqrt(x[:1])[0], lambda x: np.sqrt(x[::-1]).reshape(2, 1)[1, 0]):
            assert_array_equal(mg.grad(f)(x), [0.25, 0])

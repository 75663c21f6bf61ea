"""Jacobians in both modes and in chunks, against closed forms."""

import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad import nn
from minigrad.functional import jacobians

T = np.linspace(0, 2, 9)
P = {"rate": np.float32(1.5), "scales": np.array([2.0, -1.0])}


@pytest.fixture(params=["reverse", "forward", "reverse in chunks", "forward in chunks"])
def mode(request, monkeypatch):
    monkeypatch.setattr(jacobians, "_NODE", -np.inf if "forward" in request.param else np.inf)
    if "chunks" in request.param:
        monkeypatch.setattr(jacobians, "_CHUNK", 300)


def decay(p, t=T):
    return p["scales"][:, None] * np.exp(-p["rate"] * t), p["rate"] ** 2, 1.0


def test_trees_of_mixed_types(mode, device):
    p = {key: mg.tensor(value) for key, value in P.items()}
    curves, square, constant = mg.jacobian(decay)(p, mg.tensor(T))
    assert_allclose(curves["scales"].numpy(), np.eye(2)[:, None] * np.exp(-1.5 * T)[:, None])
    assert_allclose(curves["rate"].numpy(), -T * decay(P)[0], rtol=1e-6)
    assert (curves["rate"].dtype, curves["rate"].device) == (np.float32, device)
    assert square["rate"].item() == 3 and constant["scales"].tolist() == [0, 0]


def test_it_can_be_differentiated_and_batched(mode):
    jacobian = mg.jacobian(lambda x: np.sin(x[0] * T) * x[1:, None])
    assert mg.gradcheck(jacobian, np.array([0.3, -1, 2]), order=2)
    points = np.random.default_rng(0).normal(size=(2, 3))
    assert_allclose(mg.vmap(jacobian)(points), [jacobian(x) for x in points])


def test_an_infinite_slope_stays_in_its_own_entry(mode):
    assert_array_equal(mg.jacobian(np.sqrt)(np.array([0.0, 4.0])), [[np.inf, 0], [0, 0.25]])


def test_a_branch_that_is_not_taken_leaves_no_nan(mode):
    with np.errstate(invalid="ignore"):
        found = mg.jacobian(lambda x: np.where(x > 0, np.sqrt(x), x))(np.array([-1.0, 4.0]))
    assert_array_equal(found, [[1, 0], [0, 0.25]])


def test_a_rule_that_takes_only_real_arrays(mode):
    a = np.array([[2.0, 1], [0, 4]])
    solve = mg.primitive(lambda b: scipy.linalg.solve(a, b))
    solve.vjp(lambda g, out, b: scipy.linalg.solve(a.T, g))
    assert_allclose(mg.jacobian(solve)(np.ones(2)), np.linalg.inv(a))


def test_all_rows_see_the_same_noise_even_through_a_checkpoint(mode):
    f = mg.checkpoint(lambda x: nn.dropout(x)[::-1])
    found, y = mg.jacobian(lambda x: (f(x),) * 2, has_aux=True)(np.ones(20))
    assert_array_equal(found, np.diag(y)[:, ::-1])


@pytest.mark.parametrize("shape", [(5000, 3), (3, 5000)])
def test_the_work_follows_the_shorter_side(shape):
    a, passes = np.random.default_rng(0).normal(size=shape), []
    counted = mg.primitive(lambda x: x)
    counted.vjp(lambda g, out, x: passes.append(1) or g)
    tracemalloc.start()
    found = mg.jacobian(lambda x: counted(a @ x))(np.ones(shape[1]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_allclose(found, a)
    assert len(passes) == 1 and peak < 20 * a.nbytes


def test_memory_is_bounded_however_wide_the_graph():
    wide = np.linspace(0, 1, 400_000)
    tracemalloc.start()
    found = mg.jacobian(lambda x: x * np.sin(x[0] * wide).mean())(np.ones(100))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found[1, 0] == pytest.approx((wide * np.cos(wide)).mean())
    assert peak < 150e6  # all rows at once take 320 MB for each value


def test_scipy_fits_a_tree_of_parameters():
    start, unflatten = mg.flatten({"rate": 1.0, "scales": np.ones(2)})

    def residuals(vector):
        return (decay(unflatten(vector))[0] - decay(P)[0]).ravel()

    fit = scipy.optimize.least_squares(residuals, start, mg.jacobian(residuals))
    assert_allclose(fit.x, [1.5, 2, -1], rtol=1e-6)


def test_the_functions_can_be_pickled():
    slopes = pickle.loads(pickle.dumps(mg.vmap(mg.hessian(np.sin))))
    assert_allclose(slopes(T), -np.sin(T))

"""gradcheck is the judge of every other test, so here it is shown to reject wrong rules."""

import numpy as np
import pytest

import minigrad as mg

X = np.array([0.5, -1.0, 2.0])


def cube_with(rule):
    op = mg.primitive(lambda a: a**3)
    op.vjp(rule)
    return op


def test_a_right_rule_passes(device):
    cube = cube_with(lambda g, out, a: 3 * g * a * a)
    assert mg.gradcheck(cube, mg.tensor(X, np.float32), order=3) is True


@pytest.mark.parametrize(
    "rule",
    [
        lambda g, out, a: 3.001 * g * a * a,
        lambda g, out, a: 3 * g[::-1] * a * a,
        lambda g, out, a: 3 * a * a,
        lambda g, out, a: g * np.nan,
        lambda g, out, a: None,
    ],
)
def test_a_wrong_rule_fails_and_its_argument_is_named(rule):
    with pytest.raises(AssertionError, match="order 1 for argument 1"):
        mg.gradcheck(lambda a, b: a + cube_with(rule)(b), X, X)


@pytest.mark.parametrize(
    ("rule", "culprit"),
    [
        (lambda g, out, a: 3 * g * a * mg.raw(a), "argument 0"),
        (lambda g, out, a: 3 * mg.raw(g) * a * a, "the incoming gradient"),
    ],
)
def test_a_rule_that_is_right_only_to_first_order(rule, culprit):
    assert mg.gradcheck(cube_with(rule), X, order=1)
    with pytest.raises(AssertionError, match=f"order 2 for {culprit}"):
        mg.gradcheck(cube_with(rule), X)


def test_integers_are_constants_and_noise_is_held_fixed():
    def f(params, rows, axis):
        return np.sum(params["w"][rows] * mg.random.normal(2), axis) ** 2

    assert mg.gradcheck(f, {"w": X}, np.array([0, 0]), 0)


def test_checks_that_would_prove_nothing_are_refused():
    w = mg.tensor(X, requires_grad=True)
    with pytest.raises(ValueError, match="original tensors"):
        mg.gradcheck(lambda _: np.sum(w * w), w)
    with pytest.raises(ValueError, match="argument of floats"):
        mg.gradcheck(np.sin, 3)
    with pytest.raises(ValueError, match="gave float32"):
        mg.gradcheck(lambda x: x.astype(np.float32), X)
    with pytest.raises(ValueError, match="at least 1"):
        mg.gradcheck(np.sin, X, order=0)
    with pytest.raises(ValueError, match="returned nothing"):
        mg.gradcheck(lambda x: None, X)


@pytest.mark.parametrize("scale", [1e-30, 1e-9, 1e9])
def test_the_verdict_does_not_depend_on_the_scale(scale):
    halved = mg.primitive(lambda a: a * a)
    halved.vjp(lambda g, out, a: g * a)
    assert mg.gradcheck(lambda x: scale * x * x, np.array([0.7, 2.0]))
    with pytest.raises(AssertionError):
        mg.gradcheck(lambda x: scale * halved(x), np.array([0.7, 2.0]))

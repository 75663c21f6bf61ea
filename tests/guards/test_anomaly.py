"""detect_anomaly names the op and the line, and is silent when all is well."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn


def test_a_nan_in_the_forward_pass(device):
    x = mg.tensor([1.0, -1.0], requires_grad=True)
    with pytest.raises(FloatingPointError) as caught, mg.detect_anomaly():
        np.exp(np.log(x))
    assert "log made a NaN in the forward pass" in str(caught.value)
    assert __file__ in str(caught.value) and "np.exp(np.log(x))" in str(caught.value)


@pytest.mark.parametrize("wrap", [lambda f: f, mg.checkpoint])
def test_a_nan_in_the_backward_pass_points_at_the_forward_line(device, wrap):
    def length(x):
        return np.sqrt(np.square(x).sum())

    with mg.detect_anomaly():
        y = wrap(length)(mg.tensor([0.0, 0.0], requires_grad=True))
    with pytest.raises(FloatingPointError) as caught, np.errstate(divide="ignore"):
        y.backward()
    assert "derivative of square made a NaN" in str(caught.value)
    assert "in length\n    return np.sqrt(" in str(caught.value)


def test_a_nan_in_the_data_is_blamed_on_the_data():
    layer = nn.Linear(2, 1)
    with (
        pytest.raises(FloatingPointError, match=r"(?s)was given a NaN.*layer\("),
        mg.detect_anomaly(),
    ):
        layer([[1.0, np.nan]])


def test_a_nan_in_a_second_derivative():
    with pytest.raises(FloatingPointError, match=r"(?s)backward pass.*\*\* 1.5"):  # noqa: SIM117
        with mg.detect_anomaly(), np.errstate(divide="ignore"):
            mg.grad(mg.grad(lambda x: (x * x) ** 1.5))(0.0)


def test_a_nan_that_the_guard_drops_is_no_anomaly():
    def f(x):
        return np.where(x > 0, np.log(x), 0).sum()

    with mg.detect_anomaly(), np.errstate(divide="ignore"):
        assert mg.grad(f)(np.array([0.0, 2.0])).tolist() == [0, 0.5]
        assert mg.hessian(f)(np.array([0.0, 2.0])).tolist() == [[0, 0], [0, -0.25]]


def test_the_check_ends_with_the_block():
    with pytest.raises(FloatingPointError), mg.detect_anomaly():
        mg.tensor(np.nan) + 1
    assert np.isnan(mg.tensor(np.nan) + 1)

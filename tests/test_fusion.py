import numpy as np
import pytest
from numpy.testing import assert_allclose

import minigrad as mg
from minigrad.nn.linear import affine


def test_first_derivatives_come_from_the_fast_pass_and_higher_ones_from_the_definition():
    calls = []

    @mg.fused
    def product(a, b):
        calls.append("plain")
        return a * b

    @product.fast
    def _(a, b):
        return a * b, lambda g, wanted: (g * b, g * a)

    x = mg.tensor(3.0, requires_grad=True)
    product(x, x).backward()
    assert (x.grad.item(), calls) == (6, [])
    (slope,) = mg.gradients(product(x, x * x), [x], create_graph=True)
    assert (slope.item(), mg.gradients(slope, [x])[0].item(), calls) == (27, 18, ["plain"])


@pytest.mark.parametrize("batch", [(), (0,), (5,), (2, 3)])
def test_affine_equals_its_definition(batch, device):
    args = [mg.random.normal(shape, np.float64) for shape in [(*batch, 4), (3, 4), (3,)]]
    for arg in args:
        arg.requires_grad = True
    fast, plain = (mg.gradients(np.sin(f(*args)).sum(), args) for f in (affine, affine.plain))
    for ours, expected in zip(fast, plain, strict=True):
        assert_allclose(ours.numpy(), expected.numpy())

"""A backward rule, and how to test it

Code that is written in NumPy's functions needs no rule. Write one when the forward pass calls
something else, or when you know a simpler derivative. Nothing checks it unless you do.
"""

import matplotlib.pyplot as plt
import numpy as np
from hypothesis import find, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import minigrad as mg

# An op is a function of plain arrays. Here is |a| with its corner rounded off.


@mg.primitive
def smooth_abs(a, width):
    return np.sqrt(a * a + width * width)


# Each argument that needs a gradient gets a rule, or vector-Jacobian product: `.vjp` for the first,
# `.vjp(1)` for the second. Pass those by position. A rule takes g, the gradient for the result, the
# result, and then all of the op's arguments, options and their defaults included. The engine undoes
# broadcasting. Write rules in `np.*` calls, with no `if` on values and no writes into arguments.
# Then they can be differentiated too, and run on the GPU.


@smooth_abs.vjp
def _(g, out, a, width):
    return g * a / out


@smooth_abs.vjp(1)
def _(g, out, a, width):
    return g * width / out


# `gradcheck` compares the rules with finite differences, up to the given order, and raises an
# `AssertionError` if they differ. Fix keyword options with a lambda. Hypothesis chooses the inputs.

inputs = arrays(float, st.integers(1, 4), elements=st.floats(-5, 5))
repeatable = settings(derandomize=True, database=None, deadline=None, max_examples=50)


@repeatable
@given(inputs, st.floats(0.1, 3))
def test_smooth_abs(a, width):
    assert mg.gradcheck(smooth_abs, a, np.array(width), order=2)


test_smooth_abs()

# A test must be able to fail. This rule has lost the sign, so it is right wherever a ≥ 0, and a
# test at 1, 2 and 3 would pass. Hypothesis finds where it is wrong, and simplifies that input.

wrong = mg.primitive(lambda a: np.sqrt(a * a + 1))
wrong.vjp(lambda g, out, a: g * abs(a) / out)


def is_wrong(a):
    return not np.allclose(mg.grad(wrong)(a), (wrong(a + 1e-6) - wrong(a - 1e-6)) / 2e-6, atol=1e-4)


print("the wrong rule fails at", culprit := find(st.floats(-5, 5), is_wrong, settings=repeatable))
assert culprit < 0

x, slope = np.linspace(-4, 4, 101), mg.grad(smooth_abs)
curvature = np.array([mg.grad(slope)(a, 1.0) for a in x])
assert np.allclose(curvature, (x * x + 1) ** -1.5)  # the second derivative came for free
plt.plot(x, [slope(a, 1.0) for a in x], label="slope")
plt.plot(x, [mg.grad(wrong)(a) for a in x], "k:", label="slope by the wrong rule")
plt.plot(x, curvature, label="second derivative")
plt.gca().set(xlabel="a", title="Derivatives of √(a² + 1)")
plt.legend()
plt.savefig("03_backward_rule.png")

# In the library, `minigrad/ops/elementwise.py` defines the built-in ops in this way, and
# `tests/ops/test_table.py` tries each. `gradcheck` is in `minigrad/functional/inspection.py`.

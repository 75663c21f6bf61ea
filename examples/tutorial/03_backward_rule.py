"""A backward rule, and how to test it

A backward rule tells the engine the derivative of one operation. Code that is written in NumPy's
functions needs none. Write one when the forward pass calls something else, or when you know a
simpler derivative. The engine trusts your rule, so test it.
"""

import matplotlib.pyplot as plt
import numpy as np
from hypothesis import find, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import minigrad as mg

# An operation, or op, is a function of plain arrays. Here is |a| with its corner rounded off.


@mg.primitive
def smooth_abs(a, width):
    return np.sqrt(a * a + width * width)


# Each argument that needs a gradient gets a rule, also called a vector-Jacobian product: `.vjp` for
# the first argument, `.vjp(1)` for the second. Callers must pass those arguments by position.
#
# A rule takes g, which is the loss's gradient with respect to the op's result, then the result
# `out`, and then all of the op's arguments, options and their defaults included. It returns the
# gradient with respect to its own argument. If that was broadcast, the engine sums the gradient
# back to its shape. Write rules in `np.*` calls, with no `if` on values and no writes into
# arguments. Then the rules can be differentiated too, and run on the GPU.


@smooth_abs.vjp
def _(g, out, a, width):
    return g * a / out


@smooth_abs.vjp(1)
def _(g, out, a, width):
    return g * width / out


# `gradcheck` compares the rules with finite differences, up to the given order, and raises an
# `AssertionError` if they differ. If your op has keyword options, wrap it in a lambda that sets
# them. Hypothesis, a library for property-based testing, chooses the inputs.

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

# `mg.grad(f)` is the derivative of f by its first argument. Apply it twice, and the engine
# differentiates the rule, which gives the second derivative with no further code.

x, slope = np.linspace(-4, 4, 101), mg.grad(smooth_abs)
curvature = np.array([mg.grad(slope)(a, 1.0) for a in x])
assert np.allclose(curvature, (x * x + 1) ** -1.5)
plt.plot(x, [slope(a, 1.0) for a in x], label="slope")
plt.plot(x, [mg.grad(wrong)(a) for a in x], "k:", label="slope by the wrong rule")
plt.plot(x, curvature, label="second derivative")
plt.gca().set(xlabel="a", title="Derivatives of √(a² + 1)")
plt.legend()
plt.savefig("03_backward_rule.png")

# ## Exercises
#
# 1. Make an op of `np.logaddexp(0, a)`, with a rule that uses only g and `out`. Check it with
#    `gradcheck` at order 2. *Answer: the rule returns g·(1 − exp(−out)).*
# 2. In the first rule of `smooth_abs`, replace `out` by `mg.raw(out)`, the plain array without its
#    graph. At which order does `gradcheck` fail? *Answer: at order 2. The slope is still right, but
#    differentiating the rule now treats `out` as a constant.*
#
# ## Read next
#
# `minigrad/ops/elementwise.py`, which defines the built-in ops and their rules in this way.

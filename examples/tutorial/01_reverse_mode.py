"""Reverse mode from nothing

To differentiate a program, remember how each value was made. Then walk that record backwards, and
apply the chain rule at each step.
"""

import itertools

import matplotlib.pyplot as plt
import numpy as np

import minigrad as mg

# A `Value` is an array that remembers its parents, the values that it was computed from. It has a
# backward rule for each parent. The rule takes g, the derivative of the final result with respect
# to this value, and returns this value's contribution to the derivative with respect to the parent.
# Every operation here is elementwise, so each entry of an array is a separate scalar problem.

clock = itertools.count()


class Value:
    def __init__(self, data, *parents_and_rules):
        self.data, self.parents, self.time = data, parents_and_rules, next(clock)

    def __add__(self, other):
        return Value(self.data + other.data, (self, lambda g: g), (other, lambda g: g))

    def __mul__(self, other):
        a, b = self.data, other.data
        return Value(a * b, (self, lambda g: g * b), (other, lambda g: g * a))


def sin(x):
    return Value(np.sin(x.data), (x, lambda g: g * np.cos(x.data)))


# A value that is used twice gets the sum of two contributions, and must wait for both before it
# passes anything to its parents. Whatever uses a value was made after it, so it is enough to visit
# the values from newest to oldest. `waiting` holds the sum so far for each value not yet visited.


def gradient(output, wanted):
    waiting = {output: np.ones_like(output.data)}
    while (value := max(waiting, key=lambda v: v.time)) is not wanted:
        g = waiting.pop(value)
        for parent, rule in value.parents:
            waiting[parent] = waiting.get(parent, 0) + rule(g)
    return waiting[wanted]


# That is the whole method. Try it on y = h·h + x with h = sin(x·x), where h and x are both reused.

points = np.linspace(-2, 2, 200)
x = Value(points)
h = sin(x * x)
y = h * h + x
slope, exact = gradient(y, x), 2 * points * np.sin(2 * points**2) + 1
assert np.allclose(slope, exact)
print(f"dy/dx at x = 2: {slope[-1]:.6f} by reverse mode, {exact[-1]:.6f} by hand")

# minigrad does the same with NumPy's own functions. A tensor's `node` records the operation that
# made it and its parents. `backward` starts from a scalar, and leaves the derivative in `x.grad`.

x = mg.tensor(points, requires_grad=True)
h = np.sin(x * x)
assert h.node.op.name == "sin" and h.node.parents[0].op.name == "multiply"
(h * h + x).sum().backward()
assert np.allclose(x.grad.numpy(), exact)

plt.plot(points, y.data, label="y = sin²(x²) + x")
plt.plot(points, exact, label="dy/dx by hand")
plt.plot(points[::5], slope[::5], "k.", label="dy/dx by reverse mode")
plt.gca().set(xlabel="x", title="Reverse mode finds the slope")
plt.legend()
plt.savefig("01_reverse_mode.png")

# ## Exercises
#
# 1. Write `exp` for `Value`, and differentiate exp(sin x). Check it against cos x · exp(sin x).
# 2. Start from y = x, and repeat `y = y + y` twenty times. What is dy/dx, and how many rules does
#    `gradient` call? *Answer: 2²⁰, from 40 calls, although 2²⁰ paths lead from y back to x.*
#
# ## Read next
#
# `minigrad/core/backward.py`. Its `backward_pass` is this lesson's `gradient`. In the files beside
# it, a `Node` is a `Value`'s record of its parents, a `Primitive` is an operation with its rules,
# and `GradientSums` is `waiting`.

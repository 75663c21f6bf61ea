"""Reverse mode from nothing

To differentiate a program, remember how each value was made. Then walk that record backwards, and
apply the chain rule at each step.
"""

import itertools

import matplotlib.pyplot as plt
import numpy as np

import minigrad as mg

# A value keeps its parents, and a rule for each. The rule takes g, the derivative of the final
# result with respect to this value, and gives the derivative with respect to that parent.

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


# A value that is used twice gets the sum of two gradients, and must wait for both before it passes
# anything on. Every use is newer than the value, so it is enough to go from newest to oldest.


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

# minigrad does the same with NumPy's own functions. `backward` leaves the result in `x.grad`.

x = mg.tensor(points, requires_grad=True)
h = np.sin(x * x)
assert h.node.op.name == "sin" and h.node.parents[0].op.name == "multiply"
(h * h + x).sum().backward()
assert np.allclose(x.grad.numpy(), exact)
print("largest error of the slope:", abs(slope - exact).max())

plt.plot(points, y.data, label="y = sin²(x²) + x")
plt.plot(points, exact, label="dy/dx by hand")
plt.plot(points[::5], slope[::5], "k.", label="dy/dx by reverse mode")
plt.gca().set(xlabel="x", title="Reverse mode finds the slope")
plt.legend()
plt.savefig("01_reverse_mode.png")

# In the library, `Value` is `Node` in `minigrad/core/graph.py`, with a `Tensor` to hold it.
# `Primitive.__call__` in `minigrad/core/primitive.py` makes the nodes, with rules such as those in
# `minigrad/ops/elementwise.py`. `gradient` is `backward_pass` in `minigrad/core/backward.py`,
# and `waiting` is `minigrad/core/sums.py`, which also sums a broadcast gradient back to its shape.

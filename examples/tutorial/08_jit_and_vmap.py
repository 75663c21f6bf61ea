"""What jit records, and what vmap does

The engine and its backward rules only ever call `np.*`, and NumPy lets an array's own class handle
each such call. So an array of a special class, a tracer, can change what a whole program does,
backward pass included. `jit` and `vmap` each have one. The example is least squares.
"""

import matplotlib.pyplot as plt
import numpy as np

import minigrad as mg

rng = np.random.default_rng(0)
x = rng.normal(size=(30, 2)) * [1.0, 0.6]
y = x @ [2.0, -1.0] + 0.3 * rng.normal(size=30)


def loss(w, x, y):
    return np.mean((x @ w - y) ** 2)


# `jit` runs a function on tracers. Each wraps a real array, computes as that array does, and writes
# down every NumPy call that it takes part in. The result is a recording: a list of NumPy calls on
# fixed buffers, with no tensors and no graph. Later calls of the function replay that list. Noise
# from `mg.random` is drawn afresh in each replay. Printing the function shows its recording.


@mg.jit
def step(w):
    return w - 0.1 * mg.grad(loss)(w, x, y)


path = [np.array([-1.0, 1.5])]
for _ in range(500):
    path.append(step(path[-1]))
print(step)
exact = np.linalg.lstsq(x, y)[0]
assert step.replays > 490 and np.allclose(path[-1], exact)

# Each line is one call. A name is a buffer, with its shape in brackets, so `[]` is a scalar. The
# buffers are numbered in order of appearance, and the letter gives each one's role:
#
# | Letter | Role | Here |
# |---|---|---|
# | `i` | input: an argument of the function | `i1` is w |
# | `s` | state: an array that exists outside the function | `s0` is x, and `s3` is y |
# | `t` | temporary: a result that the replay computes | `t4` is the residual xw − y |
# | `c` | constant; a scalar one is shown by its value | `0.1` is the learning rate |
#
# One name with two shapes is two views of one buffer: `s0[2,30]` is xᵀ. The first two lines are the
# forward pass. The next four are the backward pass, which ends in the gradient `t8` = (2/30)·xᵀ·t4.
# The last two are the update. The square and the mean are missing: nothing uses the loss's own
# value, so `jit` dropped the calls that compute it.
#
# A tracer does hold a value, that of the call being recorded. But a replay runs no Python from your
# function, so an `if` on that value would take the same branch for every later input. `jit` raises
# an error rather than record that. Choose with `np.where`, which is a call like any other.

try:
    mg.jit(lambda w: w if w.sum() > 0 else -w)(exact)
except RuntimeError as error:
    print(str(error).split(". ")[0])  # the first sentence; advice follows it

# `vmap` turns a function of one example into a function of a batch. Its tracers have the shape of
# one row, but hold all the rows. The function runs once, and each NumPy call in it acts on every
# row. `vmap` of `grad` therefore gives a gradient for each example.

calls = []


def one_loss(w, row, target):
    calls.append(row.shape)
    return (row @ w - target) ** 2


w = path[0]
each = mg.vmap(mg.grad(one_loss), in_axes=(None, 0, 0))(w, x, y)  # all rows share w
assert calls == [(2,)]
print(f"one call, on a row of shape {calls[0]}, gave gradients of shape {each.shape}")
assert np.allclose(each, 2 * (x @ w - y)[:, None] * x)
assert np.allclose(each.mean(axis=0), mg.grad(loss)(w, x, y))

plt.plot(*np.transpose(path), ".-", label="replayed steps")
arrows = {"angles": "xy", "scale_units": "xy", "scale": 10, "width": 0.003, "color": "gray"}
plt.quiver(*np.tile(w, (30, 1)).T, *-each.T, **arrows, label="each row's first step, by vmap")
plt.plot(*exact, "k*", markersize=14, label="least squares")
plt.gca().set(xlabel="w₁", ylabel="w₂", ylim=(-1.3, 2.3))
plt.title("A step is the mean of the rows' own steps")
plt.legend(loc="lower left")
plt.savefig("08_jit_and_vmap.png")

# ## Exercises
#
# 1. Add the penalty `0.5 * np.sum(w**2)` to `loss`. Does `step` now record a sum? *Answer: no. Only
#    the penalty's gradient is used. The steps lead to the solution of (xᵀx + 15·I)·w = xᵀy.*
# 2. Compute `loss` at every point of `path` in one call, with `vmap`. Check it against a loop.
#    *Answer: pass `np.array(path)` as w, with `in_axes=(0, None, None)`.*
#
# ## Read next
#
# `minigrad/replay/jit.py`, which decides when to record, when to replay, and when to call the
# function as it is.

"""What jit records, and what vmap does

The engine and its rules only ever call `np.*`, and NumPy hands each call to the array that it is
given. So an array of a special kind can change what a whole program does, backward pass included.
"""

import matplotlib.pyplot as plt
import numpy as np

import minigrad as mg

rng = np.random.default_rng(0)
x = rng.normal(size=(30, 2)) * [1.0, 0.6]
y = x @ [2.0, -1.0] + 0.3 * rng.normal(size=30)
calls = []


def loss(w, x, y):
    return np.mean((x @ w - y) ** 2)


# `jit` runs a function once on stand-ins that write down each call. What is left is a list of NumPy
# calls on fixed buffers. There are no tensors, no graph, and nothing that went unread, such as the
# loss's own value. Later calls replay that list, with fresh draws if its noise is from `mg.random`.


@mg.jit
def step(w):
    return w - 0.1 * mg.grad(loss)(w, x, y)


path = [np.array([-1.0, 1.5])]
for _ in range(500):
    path.append(step(path[-1]))
print(step)
exact = np.linalg.lstsq(x, y)[0]
assert step.replays > 490 and np.allclose(path[-1], exact)

# A stand-in has a shape but no value yet, so Python cannot branch on it. Choose with `np.where`.

try:
    mg.jit(lambda w: w if w.sum() > 0 else -w)(exact)
except RuntimeError as error:
    print("refused:", error)

# `vmap` gives a function arrays that look like one row and hold them all. The function runs once,
# and each of its calls acts on every row. Around `grad`, that is a gradient for each example.


def one_loss(w, row, target):
    calls.append(row.shape)
    return (row @ w - target) ** 2


w = path[0]
each = mg.vmap(mg.grad(one_loss), in_axes=(None, 0, 0))(w, x, y)  # all rows share w
assert calls == [(2,)]
assert np.allclose(each, 2 * (x @ w - y)[:, None] * x)
assert np.allclose(each.mean(axis=0), mg.grad(loss)(w, x, y))

plt.plot(*np.transpose(path), ".-", label="replayed steps")
arrows = {"angles": "xy", "scale_units": "xy", "scale": 10, "width": 0.003, "color": "gray"}
plt.quiver(*np.tile(w, (30, 1)).T, *-each.T, **arrows, label="each example's first step, by vmap")
plt.plot(*exact, "k*", markersize=14, label="least squares")
plt.gca().set(xlabel="w₁", ylabel="w₂", title="The step is the examples' mean", ylim=(-1.3, 2.3))
plt.legend(loc="lower left")
plt.savefig("08_jit_and_vmap.png")

# In the library, the stand-ins are `minigrad/replay/traced.py`, and `minigrad/replay/program.py`
# shortens their list. vmap's arrays are `minigrad/arrays/batched.py`, with what each call does to
# the axis of rows in `minigrad/arrays/batching_rules.py`.

"""A hypergradient

A hyperparameter, such as the strength λ of a weight penalty, changes the weights that training
finds, and through them the validation loss. The derivative of the validation loss with respect to
the hyperparameter is a hypergradient. It lets gradient descent do the tuning (Berglund 2017,
§3.5.2).
"""

import matplotlib.pyplot as plt
import numpy as np

import minigrad as mg
from minigrad import optim

# The model is ridge regression, with 20 weights and only 30 noisy examples to train on, so it needs
# a penalty. The training loss J has one, and the validation loss L has none. We tune log λ, which
# keeps λ positive.

rng = np.random.default_rng(0)
inputs = rng.normal(size=(230, 20))
targets = inputs @ rng.normal(0, 0.3, 20) + rng.normal(size=230)
x, y, x_valid, y_valid = inputs[:30], targets[:30], inputs[30:], targets[30:]


def training_loss(w, log_penalty):
    return np.mean((x @ w - y) ** 2) / 2 + np.sum(np.exp(log_penalty) * w**2) / 2


def validation_loss(w):
    return np.mean((x_valid @ w - y_valid) ** 2) / 2


# The first way is to differentiate the whole of training (Eq. 3.52). Gradient descent is a program
# like any other, so put `grad` around it. This unrolled hypergradient is exact for the steps taken,
# but the graph keeps all of them in memory.


def loss_after_training(log_penalty, steps=300, lr=0.2):
    w = np.zeros(20)
    for _ in range(steps):
        w = w - lr * mg.grad(training_loss)(w, log_penalty)
    return validation_loss(w)


unrolled = mg.grad(loss_after_training)

# The second way needs only the final weights. At a minimum ∇J = 0, whatever λ is. Differentiating
# that equation gives dw/dλ = −H⁻¹·∂(∇J)/∂λ, where H is the Hessian of J (Eq. 3.51). The chain rule
# then gives the implicit hypergradient, −∇Lᵀ·H⁻¹·∂(∇J)/∂λ. For ridge regression every part has a
# closed form: H = xᵀx/30 + λI, and the derivative of ∇J with respect to log λ is λw.


def minimum(log_penalty):
    """The weights that minimise J, and its Hessian."""
    hessian = x.T @ x / 30 + np.exp(log_penalty) * np.eye(20)
    return np.linalg.solve(hessian, x.T @ y / 30), hessian


def implicit(log_penalty):
    w, hessian = minimum(log_penalty)
    return -mg.grad(validation_loss)(w) @ np.linalg.solve(hessian, np.exp(log_penalty) * w)


# Both agree with finite differences. So does the library's version, which works for any smooth loss
# at a strict minimum, and solves with H by conjugate gradients without ever forming it.

start = -2.0
above, below = (validation_loss(minimum(start + shift)[0]) for shift in (1e-5, -1e-5))
w, hyper = (mg.tensor(np.array(a), requires_grad=True) for a in (minimum(start)[0], start))
losses = (lambda: training_loss(w, hyper)), (lambda: validation_loss(w))
answers = {
    "finite differences": (above - below) / 2e-5,
    "unrolled": unrolled(start),
    "implicit": implicit(start),
    "the library's": optim.implicit_hypergradient(*losses, [w], [hyper])[0].item(),
}
for name, answer in answers.items():
    print(f"{name:>18}: {answer:.5f}")
    assert np.isclose(answer, answers["finite differences"], rtol=1e-3)

# Now descend the hypergradient. It finds the same λ as a search over a fine grid. A grid grows
# exponentially with the number of hyperparameters, while one hypergradient covers them all.

path = [start]
for _ in range(30):
    path.append(path[-1] - 4 * implicit(path[-1]))
grid = np.linspace(-4, 3, 701)
curve = [validation_loss(minimum(point)[0]) for point in grid]
best = grid[np.argmin(curve)]
print(f"lambda = {np.exp(path[-1]):.2f} by descent, and {np.exp(best):.2f} on the grid")
assert abs(path[-1] - best) < 0.01

plt.semilogx(np.exp(grid), curve, "k--", label="exact, on a grid")
plt.plot(np.exp(path), [validation_loss(minimum(point)[0]) for point in path], "o", label="descent")
plt.gca().set(xlabel="penalty λ", ylabel="validation loss after training")
plt.title("The hypergradient leads to the best penalty")
plt.legend()
plt.savefig("10_hypergradient.png")

# ## Exercises
#
# 1. Give each weight its own penalty: call `unrolled` on 20 copies of `start`. How is the result
#    related to the lesson's? *Answer: its 20 entries sum to the single hypergradient.*
# 2. The dissertation's T1-T2 method replaces H by the identity (Eq. 3.57), so that it needs no
#    solver and can run during training. Make that change in `implicit`, and compare with
#    `optim.t1t2_hypergradient(*losses, [w], [hyper])`. *Answer: the two agree. At `start` they have
#    the true hypergradient's sign, but not its size.*
#
# ## Read next
#
# `optim/hypergradients.py`, which has the implicit, unrolled and T1-T2 hypergradients.

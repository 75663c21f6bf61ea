"""A network, and a loop of your own

Training repeats three things: compute a loss, call `backward`, and move each parameter a little
against its gradient.
"""

import matplotlib.pyplot as plt
import numpy as np

import minigrad as mg
from minigrad import nn, optim

# The data is a known curve plus noise, so we know what a perfect fit would be.

mg.seed(0)
rng = np.random.default_rng(0)
x = rng.uniform(-3, 3, (1000, 1))
y = np.sin(2 * x) + 0.1 * rng.normal(size=x.shape)

# A layer is a `Module`. Set its parameters and inner layers as attributes, and write `forward` in
# NumPy. `parameters()`, `.to("gpu")`, `mg.save` and `mg.load` find the attributes by themselves.
# `as_input` gives a plain array the layer's dtype and device. Draw from `mg.random`, which gives
# float32 on the right device. `self.training` is true until you call `net.eval()`.


class Bumps(nn.Module):
    """exp(−(xWᵀ + b)²) times a learned height, with a little noise inside during training."""

    def __init__(self, n_in, n_out):
        self.linear = nn.Linear(n_in, n_out)
        self.height = nn.Parameter(1 + 0.1 * mg.random.normal((n_out,)))

    def forward(self, x):
        a = self.linear(self.as_input(x))
        if self.training:
            a = a + 0.01 * mg.random.normal(a.shape)
        return self.height * np.exp(-(a**2))


net = nn.Sequential(Bumps(1, 24), nn.Linear(24, 1))

# One step by hand. `backward` adds to each `.grad`, so that has to be cleared afterwards. The
# update itself must stay out of the graph, which is what `no_grad` is for.

errors = net(x) - y
np.mean(errors**2).backward()
assert np.allclose(net[1].bias.grad.numpy(), 2 * errors.numpy().mean())  # the bias's, by hand
with mg.no_grad():
    for parameter in net.parameters():
        parameter -= 0.05 * parameter.grad
        parameter.grad = None

# An optimiser does those last lines for you. Adam also scales the step for each entry.

optimizer, steps = optim.Adam(net.parameters(), lr=0.03), 1500
for step in range(steps):
    batch = rng.integers(len(x), size=50)
    optimizer.zero_grad()
    nn.mse_loss(net(x[batch]), y[batch]).backward()
    optimizer.lr_scale = 1 - step / steps  # a factor on lr: short steps average out noise
    optimizer.step()

# The fit is nearer to the true curve than the data is, whose noise is 0.1.

grid = np.linspace(-3, 3, 200)[:, None]
fit, exact = net.eval()(grid).numpy(), np.sin(2 * grid)
distance = np.sqrt(np.mean((fit - exact) ** 2))
print("distance from the true curve:", distance)
assert distance < 0.05

plt.plot(x, y, ".", color="silver", label="data")
plt.plot(grid, exact, "k--", label="sin 2x")
plt.plot(grid, fit, label="the network")
plt.gca().set(xlabel="x", ylabel="y", title="24 bumps, fitted by Adam")
plt.legend()
plt.savefig("02_training_loop.png")

# In the library, the step is `train_step` in `optim/step.py`. `optim/loop/training.py` has the loop
# around it, with shuffling and checkpoints, and every model's `fit` calls that. Adam is in
# `optim/first_order.py`, and `Module` in `minigrad/nn/module.py`.

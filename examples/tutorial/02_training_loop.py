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
# `as_input` converts a plain array to the layer's dtype and device. Draw noise from `mg.random`,
# which gives float32 on the right device. `self.training` is true until you call `net.eval()`.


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

# Here is one step of gradient descent by hand. `backward` adds to each parameter's `.grad`, so that
# has to be cleared afterwards. The update itself is not to be differentiated, so it runs under
# `no_grad`, where no graph is recorded.

errors = net(x) - y
np.mean(errors**2).backward()
assert np.allclose(net[1].bias.grad.numpy(), 2 * errors.numpy().mean())  # the chain rule, by hand
with mg.no_grad():
    for parameter in net.parameters():
        parameter -= 0.05 * parameter.grad
        parameter.grad = None

# An optimiser does the update and the clearing for you. Adam also divides each entry's step by the
# recent root mean square of its gradient. Each step here uses a random batch of 50 examples.

optimizer, steps = optim.Adam(net.parameters(), lr=0.03), 1500
for step in range(steps):
    batch = rng.integers(len(x), size=50)
    optimizer.zero_grad()
    nn.mse_loss(net(x[batch]), y[batch]).backward()
    optimizer.lr_scale = 1 - step / steps  # a factor on lr: short steps average out noise
    optimizer.step()

# The fit is nearer to the true curve than the data is, whose noise has standard deviation 0.1.

grid = np.linspace(-3, 3, 200)[:, None]
fit, exact = net.eval()(grid).numpy(), np.sin(2 * grid)
distance = np.sqrt(np.mean((fit - exact) ** 2))
print(f"root mean square distance from the true curve: {distance:.3f}")
assert distance < 0.05

plt.plot(x, y, ".", color="silver", label="data")
plt.plot(grid, exact, "k--", label="sin 2x")
plt.plot(grid, fit, label="the network")
plt.gca().set(xlabel="x", ylabel="y", title="24 bumps, fitted by Adam")
plt.legend()
plt.savefig("02_training_loop.png")

# ## Exercises
#
# 1. Compute the loss of `net.eval()` and call `backward`, twice, with `zero_grad` only before the
#    first time. What is in `.grad`? *Answer: twice the gradient.*
# 2. Replace `Bumps(1, 24)` by `nn.Linear(1, 24)`. What does the network learn, and why does the
#    last check fail? *Answer: two linear layers make one straight line. It is within 0.05 of the
#    least-squares line, `np.polyfit(x[:, 0], y[:, 0], 1)`.*
#
# ## Read next
#
# `optim/step.py`. Its `train_step` is the body of this lesson's loop. `optim.train` and every
# model's `fit` repeat it, and add shuffling and checkpoints.

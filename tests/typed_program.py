"""A user's program, which `make typecheck` holds to strict mypy. It also runs.

An ignore comment that is not needed is an error there, so each one shows that a mistake is caught.
"""

from typing import TYPE_CHECKING, assert_type

import numpy as np

import minigrad as mg
import minigrad.numpy as mnp
from minigrad import Tensor, models, nn, optim
from minigrad.numpy import exp


class Residual(nn.Module):
    def __init__(self, width: int):
        self.layer = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + mg.relu(self.layer(x))


def main() -> float:
    x = mg.tensor(np.ones((4, 2), np.float32), requires_grad=True)
    assert_type((2 * x.T @ x)[0].reshape(-1).sum(axis=0), Tensor)
    assert_type(nn.Linear(2, 3)(x), Tensor)
    assert_type(nn.Linear(2, 3)(input=x), Tensor)
    assert_type(nn.Sequential(nn.Linear(2, 3), nn.Tanh())(x), Tensor)
    assert_type(mg.gradients(x.sum(), [x]), list[Tensor])
    assert_type(x.grad, Tensor | None)
    assert_type(models.RBM(2, 2).fit(np.eye(2), epochs=1), models.RBM)

    row: Tensor = mnp.exp([x[0, 0], mnp.pi]) + exp(mnp.zeros(2, mnp.float32))
    mnp.linalg.norm(mnp.add.reduce(mnp.array([row, row])) + mnp.fft.fftfreq(2))

    net = Residual(2)
    optimizer = optim.SGD(net.parameters(), lr=0.1)

    @mg.jit
    def step(batch: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = nn.mse_loss(assert_type(net(batch), Tensor), -batch)
        loss.backward()
        optimizer.step()
        return loss

    if TYPE_CHECKING:
        (x * x).bakward()  # type: ignore[attr-defined]
        net(x).sum().bakward()  # type: ignore[attr-defined]
        step("text")  # type: ignore[arg-type]
    return float(step(x.detach()))

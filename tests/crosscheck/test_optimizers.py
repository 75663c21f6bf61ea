"""Each optimiser follows the path of PyTorch's, step by step."""

import inspect

import numpy as np
import pytest

import minigrad as mg
from minigrad import optim

torch = pytest.importorskip("torch")

SETTINGS = [
    ("SGD", {}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "dampening": 0.3}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
    ("Adam", {}),
    ("Adam", {"lr": 0.1, "betas": (0.7, 0.9), "eps": 1e-2, "weight_decay": 0.1}),
    ("Adam", {"lr": 0.1, "betas": (0.7, 0.8), "amsgrad": True}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.1, "weight_decay": 0.3}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.8, "eps": 1e-2, "weight_decay": 0.1}),
    ("RMSprop", {"momentum": 0.9}),
    ("RMSprop", {"alpha": 0.9, "centered": True}),
    ("RMSprop", {"alpha": 0.9, "centered": True, "momentum": 0.5}),
]


class Race:
    """Both libraries on one problem, with two groups. The second parameter skips some steps."""

    def __init__(self, name, options, size=5):
        rng = np.random.default_rng(0)
        starts = [rng.normal(size=(size, 3)), rng.normal(size=3)]
        self.ours = [mg.tensor(start, requires_grad=True) for start in starts]
        self.theirs = [torch.tensor(start, requires_grad=True) for start in starts]
        self.optimizers = [
            getattr(library, name)([{"params": [a]}, {"params": [b], "lr": 0.03}], **options)
            for library, (a, b) in [(optim, self.ours), (torch.optim, self.theirs)]
        ]

    def gradients(self, step=0):
        for xp, (a, b), optimizer in zip(
            [np, torch], [self.ours, self.theirs], self.optimizers, strict=True
        ):
            optimizer.zero_grad()
            (xp.sin(a * (1.0 if step % 7 == 3 else b) + step) ** 2).mean().backward()

    def run(self, steps):
        for step in range(steps):
            self.gradients(step)
            for optimizer in self.optimizers:
                optimizer.step()
            for a, b in zip(self.ours, self.theirs, strict=True):
                np.testing.assert_allclose(a.numpy(), b.detach().numpy(), rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize(("name", "options"), SETTINGS)
def test_twenty_steps(name, options, device):
    Race(name, options).run(20)


@pytest.mark.parametrize(("name", "options"), [SETTINGS[i] for i in (3, 4, 9)])
def test_a_parameter_of_several_blocks(name, options):
    Race(name, options, size=25_000).run(2)


@pytest.mark.filterwarnings("ignore:__array__ implementation")
@pytest.mark.parametrize(("name", "options"), SETTINGS)
def test_continuing_from_pytorchs_state(name, options):
    race = Race(name, options)
    race.run(5)
    race.optimizers[0] = getattr(optim, name)([{"params": [p]} for p in race.ours])
    race.optimizers[0].load_state_dict(race.optimizers[1].state_dict())
    race.run(5)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("clip_grad_norm_", (0.5,)),
        ("clip_grad_norm_", (100.0,)),
        ("clip_grad_norm_", (0.5, 1)),
        ("clip_grad_norm_", (0.5, np.inf)),
        ("clip_grad_value_", (0.2,)),
    ],
)
def test_clipping(name, args, device):
    race = Race("SGD", {})
    race.gradients()
    norm = getattr(optim, name)(race.ours, *args)
    expected = getattr(torch.nn.utils, name)(race.theirs, *args)
    assert norm is expected or norm.item() == pytest.approx(expected.item())
    for a, b in zip(race.ours, race.theirs, strict=True):
        np.testing.assert_allclose(a.grad.numpy(), b.grad.numpy())


@pytest.mark.parametrize("name", sorted({name for name, _ in SETTINGS}))
def test_arguments_have_pytorchs_order_and_defaults(name):
    ours, theirs = (
        [(p.name, p.default) for p in inspect.signature(getattr(o, name)).parameters.values()]
        for o in (optim, torch.optim)
    )
    assert ours == theirs[: len(ours)]

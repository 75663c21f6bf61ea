"""The GPU gives the CPU's results and errors. tests/ops/test_table.py has the same for every op."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad import nn, optim
from minigrad.arrays import devices, noise
from minigrad.random import Generator
from tests.models.test_contract import TABLE

pytestmark = pytest.mark.usefixtures("gpu")

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, 12, 3))


@pytest.fixture
def same_noise(monkeypatch):
    """Every random number is drawn on the CPU, and then moved to where it was asked for."""
    uniform, normal, integers = Generator.uniform, Generator.normal, Generator.integers

    def moved(draw):
        def method(self, shape, dtype=np.float32, device=None):
            return devices.asarray(draw(self, shape, dtype, "cpu"), device)

        return method

    monkeypatch.setattr(Generator, "uniform", moved(uniform))
    monkeypatch.setattr(Generator, "normal", moved(normal))
    monkeypatch.setattr(
        Generator,
        "integers",
        lambda self, high, shape, device=None: moved(integers)(self, high, shape, device),
    )


def assert_devices_agree(compute, tolerance):
    """`compute()` gives a dict of NumPy arrays."""
    results = {}
    for device in ("cpu", "gpu"):
        mg.set_device(device)
        mg.seed(0)
        results[device] = compute()
    assert results["cpu"].keys() == results["gpu"].keys()
    for name, expected in results["cpu"].items():
        assert np.isfinite(expected).all(), name
        assert_allclose(results["gpu"][name], expected, tolerance, tolerance, err_msg=name)


# 1 − 0.9999 is 0 in float16, and none of these settings is exact in float32.
OPTIMIZERS = [
    (optim.SGD, {"weight_decay": 0.1}),
    (optim.SGD, {"momentum": 0.9, "dampening": 0.1}),
    (optim.SGD, {"momentum": 0.9, "nesterov": True}),
    (optim.Adam, {"betas": (0.9, 0.9999)}),
    (optim.Adam, {"amsgrad": True, "weight_decay": 0.1}),
    (optim.AdamW, {}),
    (optim.RMSprop, {"alpha": 0.9999}),
    (optim.RMSprop, {"centered": True, "momentum": 0.3}),
    (optim.Newton, {}),
    (optim.NaturalGradient, {}),
    (optim.T1T2, {}),
]


def test_every_optimiser_has_a_row():
    classes = [value for value in vars(optim).values() if isinstance(value, type)]
    optimisers = {cls for cls in classes if issubclass(cls, optim.Optimizer)} - {optim.Optimizer}
    assert optimisers == {kind for kind, _ in OPTIMIZERS}


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-12)])
@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS)
def test_optimisers(kind, options, dtype, tolerance, same_noise):
    def trained():
        net, penalty = nn.Linear(3, 3).to(dtype=dtype), mg.tensor(0.1, dtype, requires_grad=True)

        def error(x, y):
            return nn.mse_loss(net(x), y)

        def loss(x, y):
            outputs = net(x)
            value = nn.mse_loss(outputs, y) + penalty * optim.l2_penalty(net.weight)
            return (value, outputs) if kind is optim.NaturalGradient else value

        if kind is optim.T1T2:
            inner = optim.SGD(net.parameters(), 0.1), optim.Adam([penalty], 0.01)
            optimizer = kind(net, *inner, error, (Y, X), every=2)
        else:
            optimizer = kind(net.parameters(), lr=0.01, **options)
        optim.train(net, loss, optimizer, (X, Y), epochs=2, batch_size=4)
        return net.state_dict() | {"penalty": penalty.numpy()}

    assert_devices_agree(trained, tolerance)


@pytest.mark.parametrize("name", TABLE)
def test_models_train_and_report_alike(name, same_noise):
    row = TABLE[name]

    def trained():
        model = row.fit(row.new(dtype=np.float64), epochs=2)
        assert model.device == mg.get_device()
        return model.state_dict() | row.outputs(model)

    assert_devices_agree(trained, 1e-7)


@pytest.mark.parametrize(
    ("batch", "right"),
    [((3,), (2,)), ((3,), (2, 2)), ((), (3, 2, 2)), ((3, 1), (4, 2, 1)), ((2,), (2, 2))],
)
def test_solve_broadcasts(batch, right):
    values = RNG.normal(size=(*batch, 2, 2)) + 3 * np.eye(2), RNG.normal(size=right)

    def solved():
        a, b = (mg.tensor(value, requires_grad=True) for value in values)
        x = np.linalg.solve(a, b)
        assert_allclose(x.numpy(), np.linalg.solve(*values))
        np.square(x).sum().backward()
        return {"a": a.grad.numpy(), "b": b.grad.numpy()}

    assert_devices_agree(solved, 1e-12)


SINGULAR = {
    "cholesky": np.linalg.cholesky,
    "inv": np.linalg.inv,
    "solve": lambda a: np.linalg.solve(a, a),
    "matrix_power": lambda a: np.linalg.matrix_power(a, -2),
    "the gradient of slogdet": lambda a: np.linalg.slogdet(a)[1].sum().backward(),
}


@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("case", SINGULAR)
def test_a_singular_matrix_is_an_error(case, batch):
    with pytest.raises(np.linalg.LinAlgError):
        SINGULAR[case](mg.tensor(np.ones((*batch, 2, 2)), requires_grad=True))


@pytest.mark.parametrize("count", [8, 9, 70])
@pytest.mark.parametrize("join", [np.concatenate, np.stack])
def test_joining_many_tensors_uploads_nothing(join, count, transfers):
    values = RNG.normal(size=(count, 2, 3))
    parts = list(mg.tensor(values, requires_grad=True))
    transfers.reset()
    whole = join(parts, axis=-1)
    if transfers.counted:
        assert transfers.to_device == 0
    assert_array_equal(whole.numpy(), join(list(values), axis=-1))


def test_saving_a_generator_costs_the_gpu_nothing_and_changes_no_draw(transfers, tmp_path):
    watched, unwatched = Generator(1), Generator(1)
    for _ in range(3):
        transfers.reset()
        mg.save(watched, tmp_path / "generator.npz")
        watched.state = watched.state
        if transfers.counted:
            assert not any(vars(transfers).values())
        assert_array_equal(watched.normal(5).get(), unwatched.normal(5).get())


def test_the_gpus_noise_is_splitmix64():
    state, expected = 2**64 - 5, []
    for _ in range(4):
        z = state = (state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        expected.append(z ^ z >> 31)
    assert noise._counter_integers(2**64 - 5, (4,), 1000).tolist() == [z % 1000 for z in expected]
    for dtype, bits in ((np.float32, 24), (np.float64, 53)):
        fractions = [(z >> 64 - bits | 1) / 2**bits for z in expected]
        assert noise._counter_uniform(2**64 - 5, (4,), dtype).tolist() == fractions

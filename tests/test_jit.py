"""A replay gives what the plain call gives. Otherwise the call is plain, or an error."""

import dataclasses
import functools
import itertools
import math
import pickle
import random
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad import nn, optim
from minigrad.functional.trees import leaves
from minigrad.replay.jit import MOST_RECORDINGS

pytestmark = pytest.mark.filterwarnings("error:jit calls")
X = np.array([[0.3, -0.7, 1.1], [0.9, 0.2, -0.4]])
SCALE = 2.0


def host(value):
    return value.numpy() if isinstance(value, mg.Tensor) else mg.tensor(value).numpy()


def assert_same(found, expected, rtol=1e-5):
    for a, b in zip(leaves(found), leaves(expected), strict=True):
        assert type(a).__name__ == type(b).__name__ or isinstance(a, mg.Tensor)
        assert_allclose(host(a), host(b), rtol=rtol, atol=1e-7, strict=True)


def compare(program, replays=1):
    """Run `program(wrap)` plainly and with jit, which must replay at least so many calls."""
    made = []

    def wrap(f):
        made.append(mg.jit(f))
        return made[-1]

    mg.seed(0)
    expected = program(lambda f: f), mg.random.uniform(2)
    mg.seed(0)
    assert_same((program(wrap), mg.random.uniform(2)), expected)
    assert sum(fast.replays for fast in made) >= replays, [fast.obstacle for fast in made]


def trainer(wrap, make=optim.Adam, width=8):
    layers = nn.Linear(3, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.2)
    net = nn.Sequential(*layers, nn.Linear(width, 2)).to(np.float64)
    optimizer = make(net.parameters(), lr=0.01)

    @wrap
    def step(x, y):
        optimizer.zero_grad()
        loss = nn.cross_entropy(net(x), y)
        loss.backward()
        optim.clip_grad_norm_(net.parameters(), 0.5)
        optimizer.step()
        return loss

    def take(rows=6):
        return step(mg.random.normal((rows, 3), float), mg.random.current().integers(2, rows))

    return net, optimizer, take


@pytest.mark.parametrize(
    "make",
    [optim.Adam, optim.AdamW, optim.RMSprop, functools.partial(optim.SGD, momentum=0.9)],
)
def test_training_follows_the_schedule_the_noise_and_the_statistics(make, device):
    def program(wrap):
        net, optimizer, take = trainer(wrap, make)
        losses = []
        for step in range(70):  # past the step that flushes subnormals
            optimizer.lr_scale = np.float64(1 - step / 70)
            losses.append(take(6 if step % 10 else 4))
        return losses, net.state_dict(), [p.grad for p in net.parameters()]

    compare(program, replays=60)


def test_large_arrays():
    def program(wrap):
        net, _, take = trainer(wrap, width=30_001)
        return [take() for _ in range(6)], net.state_dict()

    compare(program, replays=3)


CHANGES = {
    "learning rate": lambda net, optimizer: optimizer.param_groups[0].update(lr=0.5),
    "betas": lambda net, optimizer: optimizer.param_groups[0].update(betas=(0.5, 0.9)),
    "attribute": lambda net, optimizer: setattr(net[3], "p", 0.7),
    "eval": lambda net, optimizer: net.eval(),
    "frozen": lambda net, optimizer: net[0].requires_grad_(False),
    "rebound": lambda net, optimizer: setattr(net[0], "bias", nn.Parameter(np.ones(8))),
    "new memory": lambda net, optimizer: setattr(net[0].weight, "data", np.ones((8, 3))),
    "loaded": lambda net, optimizer: net.load_state_dict(
        {name: 2 * value for name, value in net.state_dict().items()}
    ),
    "optimiser loaded": lambda net, optimizer: optimizer.load_state_dict(optimizer.state_dict()),
    "new layer": lambda net, optimizer: net.append(nn.Tanh()),
    "seed": lambda net, optimizer: mg.seed(5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls_is_noticed(change):
    def program(wrap):
        net, optimizer, take = trainer(wrap)
        before = [take() for _ in range(5)]
        CHANGES[change](net, optimizer)
        return before, [take() for _ in range(6)], net.state_dict()

    compare(program, replays=6)


def test_every_kind_of_variable_is_watched(monkeypatch):
    @dataclasses.dataclass
    class Settings:
        shift: float = 0.0

    class Layer:
        gain = 1.0

        def __call__(self, x):
            return x * self.gain * SCALE

    def program(wrap):
        monkeypatch.setitem(globals(), "SCALE", 2.0)
        Layer.gain, config = 1.0, types.ModuleType("config")
        config.power, closed, array, pair = 1, 1.0, np.ones(3), (np.ones(3), [1.0])
        settings, space, layer = Settings(), types.SimpleNamespace(flag=False), Layer()
        bound = functools.partial(np.multiply, np.ones(3))

        @wrap
        def f(x, extra=np.zeros(3)):  # noqa: B008
            y = layer(x) ** config.power * math.sqrt(closed) + np.sin(array) + pair[0] * 2
            return bound(-y if space.flag else y) + pair[1][0] + settings.shift + extra * 2

        changes = [
            lambda: monkeypatch.setitem(globals(), "SCALE", 3.0),
            lambda: setattr(Layer, "gain", 0.5),
            lambda: setattr(config, "power", 3),
            lambda: array.fill(2),
            lambda: pair[0].fill(3),
            lambda: pair[1].insert(0, 4.0),
            lambda: setattr(settings, "shift", 1.5),
            lambda: setattr(space, "flag", True),
            lambda: bound.args[0].fill(5),
        ]
        results = [f(X)]
        for change in changes:
            change()
            results += [f(X), f(X)]
        closed = 4.0
        return results, f(X), f(X), f(X, extra=np.ones(3))

    compare(program, replays=12)


def test_rebound_state_and_counters():
    def program(wrap):
        state, count = {"chain": np.zeros(3), "pair": (np.ones(3), np.zeros(3))}, 0

        @wrap
        def step():
            nonlocal count
            count += 1
            noise = mg.random.current().normal(3, float)
            state["chain"] = state["chain"] + noise / count**0.5
            state["pair"] = state["pair"][::-1]
            return state["chain"] * (2 if count % 3 == 0 else 1), count

        return [step() for _ in range(12)], state, count

    compare(program, replays=9)


def _jittered(a):
    try:
        return np.linalg.cholesky(a)
    except np.linalg.LinAlgError:
        return np.linalg.cholesky(a + 2 * np.eye(2))


TURN = np.array([[0.0, 1.0], [-1.0, 0.0]])
# Each is a function, and arguments on which it does different work.
TRAPS = {
    "a caught error": (_jittered, [np.eye(2), -np.eye(2), 2 * np.eye(2), np.zeros((2, 2))]),
    "a dtype by value": (lambda a: abs(np.linalg.eigvals(a)), [np.eye(2), TURN]),
    "a layout": (lambda a: a.ravel("K"), [X.T.copy(), X.T]),
    "a type by value": (lambda k: mg.tensor([3]) * 2**k, [2, 1, 0, -1]),
    "a signed zero": (lambda z: np.copysign(X, z), [0.0, -0.0]),
    "views and copies": (lambda x: x * np.broadcast_arrays(x, 7.0)[1], [X, 2 * X]),
    "a bool index": (mg.grad(lambda x: np.sum(x[True] ** 2)), [X, 2 * X]),
}


@pytest.mark.parametrize("trap", TRAPS)
def test_work_that_depends_on_more_than_shapes(trap):
    f, arguments = TRAPS[trap]
    compare(lambda wrap: list(map(wrap(f), arguments)))


def test_arrays_keep_their_identity():
    def program(wrap):
        a, b, wave = np.arange(4.0), np.ones(4), np.ones(1, complex)
        pair = [a, b]

        @wrap
        def step():
            old, new = pair
            new[1:] = old[:-1] * 2
            pair[:] = new, old
            wave[:] *= 1j

        for _ in range(7):
            step()
        return a, b, wave.real, wave.imag, int(pair[0] is b)

    compare(program, replays=5)


def test_classes_and_decorators_are_seen_through(monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class Base:
        gain = 1.0

    def program(wrap):
        class Settings(Base):
            unused = {"a set"}, np.random.default_rng(0)

        layer = nn.Tanh()

        @wrap
        @mg.no_grad()
        def f(x, settings):
            return layer(x) * settings.gain

        results = [f(X, Settings()), f(X, Settings())]
        Settings.gain = 2.0
        results += [f(X, Settings()), f(X, Settings())]
        with monkeypatch.context() as patch:
            patch.setattr(nn.Tanh, "forward", lambda self, x: -x)
            return results, f(X, Settings()), f(X, Settings())

    compare(program, replays=4)


def test_a_file_is_written_at_every_call(tmp_path):
    fast = mg.jit(lambda x: (tmp_path / "log").touch(exist_ok=False) or x, strict=False)
    for _ in range(6):
        fast(X)
        (tmp_path / "log").unlink()


def test_results_belong_to_the_caller():
    weights = np.ones(3)
    fast = mg.jit(lambda x: (x + 1, x[0], weights[:2], x.sum(), np.arange(2)))
    first = fast(X)
    expected = pickle.loads(pickle.dumps(first))
    for part in fast(2 * X):
        part *= 0
    assert_same(first, expected)
    assert_same(fast(X), expected)
    assert isinstance(first[3], np.float64) and fast.replays == 3


def test_a_write_into_an_argument_reaches_the_caller():
    def program(wrap):
        @wrap
        def f(a, b):
            a[0] += b[0]
            return a + b

        x, y = X.copy(), X.copy()
        return f(x, y), f(x, y), f(x, x), x  # the last shares memory, and is called plainly

    compare(program, replays=2)


def test_a_replay_invalidates_a_graph_that_holds_what_it_writes():
    w = mg.tensor([1.0], requires_grad=True)
    shrink = mg.jit(lambda: np.multiply(w.edit(), 0.5, out=w.edit()))
    shrink()
    loss = np.sum(w * w)
    shrink()
    assert shrink.replays == 2
    with pytest.raises(RuntimeError, match="changed in place"):
        loss.backward()


def test_the_nan_guard_still_works_when_a_replay_meets_a_nan():
    def program(wrap):
        calls = mg.zeros(())

        @wrap
        def slope(x):
            calls.edit()[...] += 1
            noise = mg.random.uniform(3)
            return mg.grad(lambda x: np.sum(noise * np.where(x > 0, np.sqrt(x), 0)))(x)

        with np.errstate(invalid="ignore"):
            return [slope(x) for x in (abs(X), abs(X), X, X, -X, abs(X))], calls

    compare(program, replays=4)


def test_a_bad_label_is_still_an_error():
    fast = mg.jit(lambda y: nn.cross_entropy(mg.tensor(X), y))
    fast(np.array([0, 2]))
    with pytest.raises(ValueError, match="label 3 is out of range"):
        fast(np.array([0, 3]))


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x * x.sum().item(),
        lambda x: x * float(x[0, 0]),
        lambda x: x[x > 0],
        lambda x: np.unique(x),
        lambda x: np.asarray(x),
        lambda x: mg.tensor(x).numpy(),
        lambda x: x * np.allclose(x, 0),
    ],
)
def test_reading_a_value_is_an_error_that_names_the_line(read):
    with pytest.raises(RuntimeError, match=r"(?s)jit cannot record.*test_jit.py.*lambda x: "):
        mg.jit(read)(X)
    assert_same(mg.jit(read, strict=False)(X), read(X))


def _appending():
    seen = []
    return lambda x: seen.append(x.sum()) or x * len(seen)


def _generator():
    return np.random.default_rng(0)


def _filling(x):
    total = np.zeros(3)
    total += x[0]
    return total


HIDDEN = {
    "np.random": lambda: lambda x: x + np.random.rand(),  # noqa: NPY002
    "an alias of np": lambda: lambda x, xp=np: x + xp.random.rand(),
    "random": lambda: lambda x: x + random.random(),
    "a generator": lambda: functools.partial(lambda rng, x: x + rng.random(), _generator()),
    "an iterator": lambda: functools.partial(lambda n, x: x + next(n), itertools.count()),
    "a seed": lambda: lambda x: x + mg.random.Generator(1).normal(3),
    "a growing list": _appending,
    "a plain buffer": lambda: _filling,
    "checkpoint": lambda: mg.grad(mg.checkpoint(lambda x: np.sum(x * mg.random.normal(3)))),
}


@pytest.mark.parametrize("kind", HIDDEN)
def test_what_cannot_be_replayed_is_called_plainly_with_a_warning(kind):
    def program(wrap):
        random.seed(0)
        np.random.seed(0)  # noqa: NPY002
        f = wrap(HIDDEN[kind]())
        return [f(X) for _ in range(60)]

    with pytest.warns(UserWarning, match="jit calls this function plainly"):
        compare(program, replays=0)


def test_printing_happens_at_every_call(capsys):
    fast = mg.jit(lambda x: print("once") or x, strict=False)
    for _ in range(3):
        fast(X)
    assert capsys.readouterr().out == "once\n" * 3


def test_it_composes_with_the_other_transforms():
    def f(x):
        return np.sum(np.sin(x) ** 3)

    for version in (
        mg.jit(mg.grad(f)),
        mg.grad(mg.jit(f)),
        mg.jit(mg.jit(mg.grad(f))),
        mg.jit(mg.vmap(mg.grad(f))),
        mg.vmap(mg.jit(mg.grad(f))),
        mg.jit(mg.jacobian(f)),
        pickle.loads(pickle.dumps(mg.jit(mg.grad(np.sum)))),
    ):
        for x in (X, 2 * X):
            plain = mg.grad(np.sum if version.__name__ == "sum" else f)
            assert_allclose(version(x), plain(x))


def test_a_users_primitive_is_replayed():
    cube = mg.primitive(lambda a: a**3)
    cube.vjp(lambda g, out, a: 3 * g * a * a)
    compare(lambda wrap: list(map(wrap(mg.hessian(lambda x: cube(x).sum())), [X, 2 * X])), 2)


def test_the_cache_is_bounded_and_recording_stops_when_it_does_not_pay():
    fast = mg.jit(lambda x: x.sum(), strict=False)
    for n in range(100):
        assert fast(np.ones(n)) == n
    assert len(fast._recordings) == MOST_RECORDINGS and fast.replays < 20


def test_threads_may_share_a_function():
    fast = mg.jit(lambda x: np.tanh(x @ X.T).sum())
    inputs = [np.full((50, 3), i / 100) for i in range(200)]
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(fast, inputs)), [fast.f(x) for x in inputs])


def test_the_printed_program_is_the_shortened_one():
    def f(x):
        np.cos(x)  # nobody reads this
        return np.exp(x.T).copy(order="K") * np.exp(x.T) + 1

    fast = mg.jit(f)
    fast(X)
    assert [line.split(" = ")[1].split("(")[0] for line in str(fast).splitlines()] == [
        "exp",
        "multiply",
        "add",
    ]


def test_a_changing_number_is_replayed_in_the_dtype_that_a_ufunc_is_asked_for(device):
    step = mg.jit(lambda x, a: np.multiply(x, a, dtype=np.float64))
    x = mg.raw(mg.ones(2, np.float32))
    assert all(step(x, k / 10).tolist() == [k / 10] * 2 for k in range(1, 30))
    assert step.replays >= 28

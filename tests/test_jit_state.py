"""What `jit` watches, what it leaves alone, and which steps are replayed without being asked."""

import contextlib
import dataclasses
import datetime
import enum
import gc
import io
import itertools
import logging
import pathlib
import sys
import threading
import time
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg

import minigrad as mg
from minigrad import models, nn, optim
from minigrad.models.energy import partition
from minigrad.models.energy.units import Binary
from minigrad.replay.recording import Recording
from tests.models.energy.test_samplers import Well
from tests.models.test_replay import steps  # noqa: F401 (a fixture)
from tests.test_jit import X, compare

pytestmark = pytest.mark.filterwarnings("error:jit calls")
BITS = np.random.default_rng(0).integers(0, 2, (20, 6)).astype(np.float32)


# ------------------------------------------------------------------------------------ the default


class OwnLoss(models.RBM):
    def loss(self, batch):
        return 2 * super().loss(batch)


class OwnUnits(Binary):
    def sample(self, a):
        return super().sample(a)


class OwnStep(optim.SGD):
    def step(self):
        super().step()


def patched():
    rbm = models.RBM(6, 3)
    rbm.loss = lambda batch: models.RBM.loss(rbm, batch)
    return rbm


def fit(model, **options):
    return model.fit(BITS, epochs=3, batch_size=5, **options)


WITH_OWN_CODE = {
    "a subclass": lambda **jit: fit(OwnLoss(6, 3), **jit),
    "a patched method": lambda **jit: fit(patched(), **jit),
    "a part": lambda **jit: fit(models.RBM(6, 3, hidden=OwnUnits()), **jit),
    "a hook": lambda **jit: fit(models.DAE(6, 3), after_step=lambda: None, **jit),
    "an optimiser": lambda **jit: fit(models.DAE(6, 3), optimizer=lambda p: OwnStep(p, 0.1), **jit),
    "an energy": lambda **jit: partition.ais(Well(), 5, 120, **jit),
}


@pytest.mark.parametrize("case", WITH_OWN_CODE)
def test_a_users_code_is_replayed_only_on_request(case, steps):  # noqa: F811
    WITH_OWN_CODE[case]()
    assert not steps[-1].replays and "jit=True" in steps[-1].obstacle
    WITH_OWN_CODE[case](jit=True)
    assert steps[-1].replays >= 8, steps[-1].obstacle


@pytest.mark.parametrize(
    "target", ["minigrad.distributions.sigmoid", "minigrad.nn.Module.__call__"]
)
def test_a_patched_library_is_not_replayed_by_default(target, steps, monkeypatch):  # noqa: F811
    real = mg.sigmoid if "sigmoid" in target else nn.Module.__call__
    monkeypatch.setattr(target, lambda *args: real(*args))
    fit(models.DAE(6, 3))
    assert not steps[-1].replays and "<lambda>: pass jit=True" in steps[-1].obstacle


def test_callbacks_outside_the_step_do_not_stop_the_default_replay(steps):  # noqa: F811
    model = models.DAE(6, 3)
    model.log, model.describe = logging.getLogger("test"), lambda: print("a DAE")
    fit(model, schedule=lambda done: 1 - done, evaluate=lambda: {"now": time.time()})
    assert steps[-1].replays >= 8, steps[-1].obstacle


def test_by_default_a_hook_sees_the_real_arrays():
    net, seen = nn.Linear(6, 1), set()
    optimizer = optim.SGD(net.parameters(), 0.1)
    hook = {"after_step": lambda: seen.add(id(mg.raw(net.weight)))}
    optim.train(net, lambda x: net(x).mean(), optimizer, (BITS,), epochs=4, batch_size=1, **hook)
    assert seen == {id(mg.raw(net.weight))}


@pytest.mark.parametrize("jit", [None, True])
def test_a_finished_run_frees_its_optimiser_with_no_collection(jit):
    gc.disable()
    try:
        net = nn.Linear(6, 1)
        optimizer = optim.Adam(net.parameters())
        optim.train(
            net, lambda x: net(x).mean(), optimizer, (BITS,), epochs=3, batch_size=1, jit=jit
        )
        average = weakref.ref(mg.raw(optimizer.state[0]["exp_avg"]))
        del optimizer
        assert average() is None
    finally:
        gc.enable()


# ------------------------------------------------------------------------------- what is noticed


def test_an_attribute_of_a_parameters_subclass():
    class Masked(nn.Parameter):
        gain = 1.0

    def program(wrap):
        w, Masked.gain = Masked(np.ones(3)), 1.0
        w.mask = np.ones(3)
        f = wrap(lambda x: (x * w * w.mask * w.gain).detach())
        results = [f(X), f(X)]
        w.mask = np.arange(3.0)
        results += [f(X), f(X)]
        Masked.gain = 2.0
        return results, f(X), f(X)

    compare(program, replays=3)


def test_reloaded_and_replaced_functions(monkeypatch):
    def program(wrap):
        def helper(x, shift=0.0):
            return 2 * x + shift

        class Tools:
            half = staticmethod(lambda x: x / 2)

        class OtherTools:
            half = staticmethod(lambda x: x / 5)

        tools = Tools()
        f = wrap(lambda x: np.cos(helper(x)) + tools.half(x))
        with monkeypatch.context() as patch:
            changes = [
                lambda: setattr(helper, "__code__", (lambda x, shift: 3 * x + shift).__code__),
                lambda: setattr(helper, "__defaults__", (1.0,)),
                lambda: setattr(Tools, "half", staticmethod(lambda x: x / 4)),
                lambda: setattr(tools, "__class__", OtherTools),
                lambda: patch.setattr(np, "cos", np.sin),
            ]
            return f(X), [(change() and (), f(X), f(X))[1:] for change in changes]

    compare(program, replays=5)


def test_the_order_of_a_dict():
    def program(wrap):
        stages = {"a": np.tanh, "b": np.exp}

        @wrap
        def f(x):
            for stage in stages.values():
                x = stage(x)
            return x

        before = f(X), f(X)
        stages["a"] = stages.pop("a")
        return before, f(X), f(X)

    compare(program, replays=3)


def test_an_attribute_that_the_code_does_not_name():
    class Settings:
        def __init__(self):
            self.gains = [1.0, 2.0]

        def stage_1(self, x):
            return x * getattr(self, "".join(["gain", "s"]))[1]

    def program(wrap):
        settings = Settings()
        f = wrap(lambda x: getattr(settings, f"stage_{len(x) - 1}")(x))
        before = f(X), f(X)
        settings.gains[1] = 5.0
        return before, f(X), f(X), f(X)

    compare(program, replays=4)


Phase = enum.Enum("Phase", "A B C D")
SEEN_BY_IDENTITY = {
    "enums": (list(Phase), lambda value: value is Phase.C),
    "functions": ([np.sin, np.cos, mg.sigmoid, mg.relu], lambda value: value is mg.sigmoid),
    "strings": (["a", "b", "cd", "e"], lambda value: callable(value) or value in "cd"),
    "large lists": ([[0] * 300, (0,) * 300] * 2, lambda value: type(value) is list),
}


@pytest.mark.parametrize("kind", SEEN_BY_IDENTITY)
def test_a_value_that_keeps_changing_and_is_only_told_apart(kind):
    values, test = SEEN_BY_IDENTITY[kind]

    def program(wrap):
        config, results = Config(), []
        f = wrap(lambda x: x * (2 if test(config.out) else 3))
        for value in values:
            config.out = value
            results += [f(X) for _ in range(3)]
        return results

    compare(program, replays=6)


def test_a_large_container_that_is_read():
    def program(wrap):
        table = dict.fromkeys(range(1000), 1.0)
        f = wrap(lambda x: x * table[7])
        before = f(X), f(X)
        table[7] = 2.0
        return before, f(X), f(X)

    compare(program, replays=3)


# ------------------------------------------------------------------------------ what is left alone


@dataclasses.dataclass
class Config:
    scale: float = 2.0
    out: pathlib.Path = pathlib.Path("runs")


class Trainer:
    def __init__(self, **beside):
        self.net, self.config = nn.Linear(3, 1, dtype=np.float64), Config()
        self.optimizer, self.verbose = optim.SGD(self.net.parameters(), lr=0.01), False
        vars(self).update(beside)

    def step(self, x):
        self.optimizer.zero_grad()
        loss = self.config.scale * np.log(1 + self.net(x) ** 2).sum()
        loss.backward()
        self.optimizer.step()
        if self.verbose:
            self.log.write("0\n")
        return loss.detach()

    def report(self):
        print(self.history, time.time())


class TrainerModule(Trainer, nn.Module):
    pass


@pytest.mark.parametrize("kind", [Trainer, TrainerModule])
def test_state_beside_the_step_neither_stops_replay_nor_is_watched(kind):
    def program(wrap):
        trainer = kind(
            log=io.StringIO(),
            logger=logging.getLogger("test"),
            lock=threading.Lock(),
            rows=itertools.count(),
            names=np.array(["a", "b"]),
            vocabulary={str(n): n for n in range(50_000)},
            history=[],
        )
        steps.append(wrap(trainer.step))
        for number in range(60):
            trainer.history.append(steps[-1](X).item())
            trainer.status, trainer.when = f"step {number}", datetime.datetime.now()
        return trainer.history

    steps = []  # noqa: F811
    compare(program, replays=50)
    assert len(steps[-1]._recordings[0][1].slots) < 400


def test_an_obstacle_is_named_by_its_route():
    trainer = Trainer(log=io.StringIO())
    step = mg.jit(trainer.step)
    step(X)
    trainer.verbose = True
    with pytest.warns(UserWarning, match=r"StringIO.*self\.log"):
        for _ in range(3):
            step(X)
    assert trainer.log.getvalue() == "0\n" * 3


def test_another_thread_uses_what_is_behind_a_tripwire(monkeypatch):
    trainer, trace = Trainer(log=io.StringIO(), history=[1]), Recording._trace

    def meanwhile():
        trainer.log.write(str(len(trainer.history) + trainer.history[0]))

    def trace_and_meddle(*args):
        outputs = trace(*args)
        assert type(trainer.log) is not io.StringIO
        thread = threading.Thread(target=meanwhile)
        thread.start()
        thread.join()
        return outputs

    monkeypatch.setattr(Recording, "_trace", trace_and_meddle)
    step = mg.jit(trainer.step)
    for _ in range(5):
        step(X)
    assert step.replays and set(trainer.log.getvalue()) == {"2"}


# ----------------------------------------------------------------------------------- interruptions


def test_ctrl_c_in_a_recording_leaves_no_tracer():
    """It is raised at every 97th line that the recording's own files run."""

    def interrupted_at(count):
        trainer, lines = Trainer(log=io.StringIO()), itertools.count()

        def trace(frame, event, _):
            if not frame.f_code.co_filename.endswith(("recording.py", "slots.py")):
                return None
            if event == "line" and inside and next(lines) == count:
                raise KeyboardInterrupt
            inside.extend([True] * (frame.f_code.co_name == "_trace"))
            return trace

        step, inside = mg.jit(trainer.step), []
        for _ in range(2):  # which show what varies
            step(X)
        assert not step.replays
        sys.settrace(trace)
        with contextlib.suppress(KeyboardInterrupt):
            step(X)
        sys.settrace(None)
        assert type(mg.raw(trainer.net.weight)) is np.ndarray, count
        assert type(trainer.log) is io.StringIO and type(vars(Trainer)["report"]) is type(trace)
        assert np.isfinite(trainer.step(X).item())
        return step.replays == 0

    assert sum(1 for _ in itertools.takewhile(interrupted_at, range(0, 20_000, 97))) in range(
        30, 200
    )


# -------------------------------------------------------------------------------------- primitives


def test_a_primitive_that_wraps_scipy_is_one_call():
    def program(wrap):
        bands = np.array([[-1.0] * 4, [3.0] * 4, [-1.0] * 4])
        solve = mg.primitive(lambda b: linalg.solve_banded((1, 1), bands, b))
        solve.vjp(lambda g, out, b: linalg.solve_banded((1, 1), bands, g))
        length = mg.primitive(lambda b: float(linalg.norm(b)))
        length.vjp(lambda g, out, b: g * b / out)

        @wrap
        def step(b):
            first = solve(b)
            bands[1] += 1  # which the second solve must see
            return first, mg.grad(lambda b: length(solve(b)))(b), mg.vmap(solve)(np.stack([b, -b]))

        return [step(np.arange(4.0) + k) for k in range(4)]

    compare(program, replays=4)


def test_a_foreign_primitive_runs_at_every_replay():
    seen = []
    noted = mg.primitive(lambda a: seen.append(a[0, 0].item()) or a)
    step = mg.jit(lambda x: noted(x + 1))
    step(X)
    seen.clear()
    step(2 * X)
    assert seen == [2 * X[0, 0] + 1] and step.replays == 2


def test_a_foreign_primitive_sees_what_the_step_has_assigned():
    config = Config()
    scaled = mg.primitive(lambda a: linalg.norm(a) * config.scale)

    def f(x):
        before, config.scale = config.scale, 5.0
        first = scaled(x)
        config.scale = before
        return first + scaled(x)

    assert_allclose(list(map(mg.jit(f, strict=False), [X] * 5)), 7 * linalg.norm(X))


def test_a_foreign_primitive_that_closes_over_the_steps_values_is_not_replayed():
    def f(x):
        matrix = x @ x.T
        return mg.primitive(lambda b: linalg.solve(matrix, b))(x)

    step = mg.jit(f, strict=False)
    for x in (X, 2 * X, X + 1):
        assert_allclose(step(x), f(x))


def test_options_in_a_decorator():
    @mg.jit(strict=False)
    def positive(x):
        return x if x.sum() > 0 else -x

    assert_array_equal(positive(-abs(X)), abs(X))

import json
import math
import signal
import subprocess
import sys
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.optim import Range

ROOT = Path(__file__).parents[2]
METHODS = ["grid", "random", "gp"]
SPACE = {"rate": Range(1e-4, 1, log=True), "depth": Range(1, 9, integer=True), "act": [abs, "b"]}


def bowl(rate, depth, act):
    """Lowest at 0.02, 6 and "b". Its noise comes from the trial's generator."""
    noise = 1e-3 * mg.random.uniform(()).item()
    return math.log10(rate / 0.02) ** 2 + (depth - 6) ** 2 / 4 + (act != "b") + noise


def run(method, objective=bowl, trials=13, **options):
    return optim.search(objective, SPACE, method=method, trials=trials, **options)


def test_gp_finds_the_bottom_of_a_mixed_space_and_never_repeats_itself():
    result = run("gp", trials=28)
    assert result.best.settings == {"rate": pytest.approx(0.02, rel=0.15), "depth": 6, "act": "b"}
    assert result.best.value < run("random", trials=28).best.value / 10
    assert len({tuple(trial.settings.values()) for trial in result.trials}) == 28


def test_a_trials_seed_repeats_it_and_the_callers_stream_is_untouched():
    state = mg.random.current().state
    result = run("random")
    assert mg.random.current().state == state
    mg.seed(result.best.seed)
    assert bowl(**result.best.settings) == result.best.value
    assert len({trial.seed for trial in result.trials + run("random", seed=1).trials}) == 26


@pytest.mark.parametrize("method", METHODS)
def test_threads_give_the_serial_result(method):
    with ThreadPoolExecutor(3) as pool:
        assert run(method, executor=pool, at_once=3) == run(method, at_once=3)


def test_the_model_stays_on_the_cpu_whatever_the_default_device(gpu):
    result = optim.search(lambda x: x * x, {"x": Range(-1, 1)}, trials=12)
    assert result.best.value < 0.01


@pytest.mark.slow
def test_a_process_pool_gives_the_serial_result():
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        assert run("gp", executor=pool, at_once=2) == run("gp", at_once=2)


@pytest.mark.slow
def test_a_dask_cluster_gives_the_serial_result(monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    loopback = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    }
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster,
        distributed.Client(cluster) as client,
    ):
        assert run("random", executor=client.get_executor()) == run("random")
        assert all(client.run(lambda dask_worker: dask_worker.state.executed_count).values())


@pytest.mark.parametrize("method", METHODS)
def test_failed_trials_are_recorded_and_the_search_goes_on(method, tmp_path):
    def fragile(rate, depth, act):
        if depth < 4:
            raise RuntimeError("too shallow")
        return math.nan if rate > 0.1 else 1e300 if act is abs else bowl(rate, depth, act)

    with pytest.warns(RuntimeWarning) as caught:
        result = run(method, fragile, checkpoint=tmp_path / "log")
    shallow = sum(trial.settings["depth"] < 4 for trial in result.trials)
    failed = sum(math.isnan(trial.value) for trial in result.trials)
    assert f"{failed} of {len(result.trials)} trials failed" in str(caught[-1].message)
    assert f"{shallow} with RuntimeError: too shallow" in str(caught[-1].message)
    errors = {trial.error for trial in result.trials}
    assert errors == {None, "RuntimeError: too shallow", "the objective gave nan"}
    assert all(math.isnan(trial.value) == bool(trial.error) for trial in result.trials)
    assert result.best.value < 100
    with pytest.warns(RuntimeWarning, match="trials failed"):
        again = run(method, lambda **_: 1 / 0, checkpoint=tmp_path / "log", resume=True)
    np.testing.assert_equal(again, result)


def test_a_search_in_which_everything_fails_says_why():
    with pytest.warns(RuntimeWarning, match="13 of 13"):
        result = run("gp", lambda **_: 1 / 0)
    assert len(result.trials) == 13
    with pytest.raises(ValueError, match=r"every trial failed.*ZeroDivisionError"):
        _ = result.best


@pytest.mark.parametrize(("method", "at_once"), [("random", 1), ("gp", 1), ("gp", 3)])
def test_no_discrete_setting_is_repeated(method, at_once, tmp_path):
    space = {"pick": ["a", "b"], "n": Range(1, 7, log=True, integer=True)}
    options = {"method": method, "at_once": at_once, "checkpoint": tmp_path / "log", "resume": True}
    for trials in (6, 30, 40):
        result = optim.search(lambda pick, n: 1.0, space, trials=trials, **options)
        settings = [tuple(trial.settings.values()) for trial in result.trials]
        assert len(settings) == len(set(settings)) == min(trials, 14)


@dataclass
class Shape:
    width: int


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (lambda: lambda x: x + 1, lambda: lambda x: x - 1),
        (lambda: partial(round, ndigits=1), lambda: partial(round, ndigits=2)),
        (lambda: optim.linear_decay(0.5), lambda: optim.linear_decay(0.2)),
        (lambda: nn.Dropout(0.1), lambda: nn.Dropout(0.5)),
        (lambda: nn.Linear(2, 2), lambda: nn.Linear(2, 3)),
        (lambda: Shape(1), lambda: Shape(2)),
        (lambda: {"a", "b"}, lambda: {"a", "c"}),
        (lambda: {(1, 2): 3}, lambda: {(1, 2): 4}),
        (lambda: np.arange(3), lambda: np.arange(3)[::-1]),
        (lambda: Path("a"), lambda: Path("b")),
        (lambda: np.dtype("f4"), lambda: np.dtype("f8")),
    ],
)
def test_a_changed_choice_is_refused_by_name(old, new, tmp_path):
    def resume(choice, value):
        options = {"trials": 1, "checkpoint": tmp_path / "log", "resume": True}
        return optim.search(lambda kind: value, {"kind": [choice]}, **options).best.value

    assert resume(old(), 1.0) == resume(old(), 2.0) == 1.0
    with pytest.raises(ValueError, match="it has kind"):
        resume(new(), 3.0)


def test_an_objective_on_other_data_is_refused(tmp_path):
    def on(rows, epochs=1):
        objective = partial(lambda x, epochs: x * rows.sum(), epochs=epochs)
        options = {"trials": 2, "checkpoint": tmp_path / "log", "resume": True}
        return optim.search(objective, {"x": Range(0, 1)}, **options)

    assert on(np.ones(3)) == on(np.ones(3))
    with pytest.raises(ValueError, match="the objective's rows"):
        on(np.zeros(3))
    with pytest.raises(ValueError, match="the objective's epochs 1, not 2"):
        on(np.ones(3), epochs=2)


def test_an_objective_may_return_its_loss_tensor():
    weight = mg.tensor(2.0, requires_grad=True)
    assert optim.search(lambda x: weight * x, {"x": [3]}, trials=1).best.value == 6


def counting(calls, stop_at=None, action=None):
    def objective(**settings):
        if len(calls) == stop_at:
            action()
        calls.append(settings)
        return bowl(**settings)

    return objective


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_a_killed_search_resumes_with_nothing_lost_or_repeated(tmp_path):
    path, calls = tmp_path / "log", []
    script = (
        "import signal; from tests.optim.test_outer_loop import counting, run\n"
        "kill = lambda: signal.raise_signal(signal.SIGKILL)\n"
        f"run('gp', counting([], 11, kill), at_once=2, checkpoint={str(path)!r})"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == -signal.SIGKILL
    with path.open("a") as file:
        file.write('{"number": 11, "sett')  # as if the kill had come in the middle of a write
    resumed = run("gp", counting(calls), at_once=2, checkpoint=path, resume=True)
    assert resumed == run("gp", at_once=2)
    assert calls == [trial.settings for trial in resumed.trials[11:]]
    lines = [json.loads(line) for line in path.read_text().splitlines()[1:]]
    assert [line["number"] for line in lines] == list(range(13))


def test_a_finished_search_can_be_extended(tmp_path):
    options, calls = {"checkpoint": tmp_path / "log", "resume": True}, []
    run("random", trials=5, **options)
    options["checkpoint"].write_bytes(options["checkpoint"].read_bytes().rstrip())  # by an editor
    assert run("random", counting(calls), **options) == run("random")
    assert len(calls) == 8


def test_a_broken_executor_raises_keeps_finished_trials_and_cancels_the_rest(tmp_path):
    futures, calls = [], []

    class Breaking(Executor):
        def submit(self, function, *args):
            futures.append(Future())
            if len(futures) == 2:
                futures[-1].set_exception(ConnectionError("lost a worker"))
            elif len(futures) <= 6:
                futures[-1].set_result(function(*args))
            return futures[-1]

    options = {"checkpoint": tmp_path / "log", "resume": True}
    with pytest.raises(ConnectionError):
        run("random", executor=Breaking(), **options)
    assert all(future.cancelled() for future in futures[6:])
    assert run("random", counting(calls), **options) == run("random")
    assert len(calls) == 13 - 5


def test_another_file_is_never_overwritten_or_resumed(tmp_path):
    path = tmp_path / "log"
    run("random", checkpoint=path)
    for content, options, error, message in [
        (path.read_bytes(), {}, FileExistsError, "resume=True"),
        (path.read_bytes(), {"resume": True, "seed": 1}, ValueError, "seed 0, not 1"),
        (
            path.read_bytes().replace(b'int": [0', b'int": [5'),
            {"resume": True},
            ValueError,
            "line 2",
        ),
        (path.read_bytes() + b"[]\n", {"resume": True}, ValueError, "line 15 is damaged"),
        (b"my notes", {"resume": True}, ValueError, "not a checkpoint"),
    ]:
        path.write_bytes(content)
        with pytest.raises(error, match=message):
            run("random", checkpoint=path, **options)
        assert path.read_bytes() == content


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"method": "bayes"}, ValueError, "method must be"),
        ({"trials": 0}, ValueError, "1 to 1000 trials"),
        ({"trials": 1001}, ValueError, "1 to 1000 trials"),
        ({"method": "grid", "trials": 7}, ValueError, "smallest grid has 8"),
        ({"at_once": 0}, ValueError, "at_once"),
        ({"resume": True}, ValueError, "path of a checkpoint"),
        ({"objective": lambda rate, deep, act: 0}, TypeError, "deep"),
    ],
)
def test_bad_arguments_are_refused_before_any_trial(options, error, message):
    with pytest.raises(error, match=message):
        run(**{"method": "gp"} | options)

import math
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim

ROOT = Path(__file__).parents[2]
ROWS = np.random.default_rng(0).normal(size=(23, 4))
LABELS = (ROWS[:, 0] > 0).astype(int)


def run(seed=0, epochs=4, batch_size=5, tap=lambda value: value, width=6, **options):
    """Train a noisy network. `tap` sees each step's loss. Returns the weights and the history."""
    with mg.random.Generator(seed):
        net = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Dropout(0.2), nn.Linear(width, 2))
        history = optim.train(
            net,
            lambda x, y: tap(nn.cross_entropy(net(x), y)),
            optim.Adam(net.parameters(), lr=0.05),
            (ROWS, LABELS),
            epochs=epochs,
            batch_size=batch_size,
            schedule=optim.linear_decay(0.5),
            **options,
        )
    return net.state_dict(), history


def at_step(number, action):
    """A `tap` that hands the loss of one step, counted from 1 over all epochs, to `action`."""
    steps = iter(range(1, 10_000))
    return lambda value: action(value) if next(steps) == number else value


def linear_run(loss, data, **options):
    net = nn.Linear(1, 1)
    optimizer = optim.SGD(net.parameters())
    return optim.train(
        net, lambda *b: loss(optimizer, *b) + 0 * net.bias.sum(), optimizer, data, **options
    )


def test_training_learns_and_records_each_epoch(device):
    _, history = run(epochs=12, evaluate=lambda: {"answer": np.float32(42)})
    assert [record["epoch"] for record in history] == list(range(1, 13))
    assert history[-1]["loss"] < history[0]["loss"] / 2
    assert history[-1]["answer"] == 42


def test_every_row_comes_once_an_epoch_in_a_new_order_with_a_short_last_batch():
    seen = []

    def loss(_, x, y):
        assert x.dtype == np.float32
        np.testing.assert_array_equal(x.numpy(), 2 * y.numpy())
        seen.append(y.numpy().tolist())
        return 0

    linear_run(loss, (2.0 * np.arange(11), np.arange(11)), epochs=2, batch_size=4)
    assert [len(batch) for batch in seen] == [4, 4, 3, 4, 4, 3]
    first, second = np.concatenate(seen).reshape(2, 11).tolist()
    assert sorted(first) == sorted(second) == list(range(11))
    assert first != second


def test_hooks_and_schedule_run_in_order():
    events = []

    def loss(optimizer, x):
        events.append(optimizer.lr_scale)
        return 0

    linear_run(
        loss,
        lambda: [(0,), (1,)],
        epochs=2,
        schedule=lambda done: 1 - done,
        before_step=lambda: events.append("before"),
        after_step=lambda: events.append("after"),
    )
    assert events == [
        event for scale in (1, 0.75, 0.5, 0.25) for event in (scale, "before", "after")
    ]


def test_evaluation_does_not_change_the_course_of_training():
    noisy, _ = run(evaluate=lambda: {"noise": mg.random.normal(50).sum()})
    np.testing.assert_equal(noisy, run()[0])


def test_stop_ends_training_and_sees_the_last_epoch():
    assert len(run(stop=lambda history: len(history) == 2)[1]) == 2
    seen = []
    run(epochs=3, stop=lambda history: seen.append(len(history)))
    assert seen == [1, 2, 3]


class Tally(mg.Saveable):
    def __init__(self):
        self.epochs = []

    def __call__(self, history):
        self.epochs.append(len(history))
        return False


def interrupt(value):
    raise KeyboardInterrupt


def test_resume_is_bit_for_bit_and_restores_the_stopping_rule(tmp_path):
    options = {"checkpoint": tmp_path / "run.npz", "resume": True}
    with pytest.raises(KeyboardInterrupt):
        run(tap=at_step(13, interrupt), stop=Tally(), **options)
    steps, tally = [], Tally()
    resumed = run(tap=lambda value: steps.append(1) or value, stop=tally, **options)
    np.testing.assert_equal(resumed, run())
    assert len(steps) == 10
    assert tally.epochs == [1, 2, 3, 4]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("name", ["SIGKILL", "SIGINT"])
def test_resume_after_a_real_signal(tmp_path, name):
    path = tmp_path / "run.npz"
    script = (
        "import signal; from tests.optim.test_training import at_step, run\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # a background job ignores it
        f"run(checkpoint={str(path)!r}, "
        f"tap=at_step(8, lambda value: signal.raise_signal(signal.{name})))"
    )
    ended = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True)
    assert ended.returncode == -getattr(signal, name), ended.stderr
    assert len(mg.load(path)["history"]) == 1
    np.testing.assert_equal(run(checkpoint=path, resume=True), run())


def test_divergence_names_the_step_and_keeps_the_checkpoint(tmp_path):
    options = {"checkpoint": tmp_path / "run.npz", "resume": True}
    with pytest.raises(FloatingPointError, match="step 3 of epoch 2"):
        run(tap=at_step(8, lambda value: value * math.nan), **options)
    assert len(mg.load(options["checkpoint"])["history"]) == 1
    np.testing.assert_equal(run(**options), run())


def test_weights_that_diverge_on_an_epochs_last_step_are_not_saved(tmp_path):
    spoil = mg.primitive(lambda a: a.copy())
    spoil.vjp(lambda g, out, a: g * math.nan)
    with pytest.raises(FloatingPointError, match="step 5 of epoch 1"):
        run(tap=at_step(5, spoil), checkpoint=tmp_path / "run.npz")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "message"),
    [({"batch_size": 6}, "batch_size"), ({"epochs": 1}, "has 2 epochs"), ({"width": 3}, "shape")],
)
def test_resume_refuses_another_runs_checkpoint_and_leaves_it(tmp_path, change, message):
    path = tmp_path / "run.npz"
    run(epochs=2, checkpoint=path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=f"cannot resume.*{message}"):
        run(checkpoint=path, resume=True, **change)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("data", "options", "error", "message"),
    [
        (ROWS, {}, TypeError, "tuple of arrays"),
        ((ROWS, LABELS[:5]), {}, ValueError, "same, positive number of rows"),
        ((ROWS[:0],), {}, ValueError, "positive number of rows"),
        (list, {}, ValueError, "no batches"),
        ((ROWS,), {"batch_size": 0}, ValueError, "batch_size"),
        ((ROWS,), {"resume": True}, ValueError, "path of a checkpoint"),
    ],
)
def test_bad_arguments_are_named(data, options, error, message):
    with pytest.raises(error, match=message):
        linear_run(lambda *_: 0, data, epochs=1, **options)


def test_threads_get_what_they_would_alone():
    together = Barrier(3, timeout=60)  # so that the threads really take turns, step by step

    def in_step(seed):
        return run(seed, after_step=together.wait, evaluate=lambda: {"turn": 0 * together.wait()})

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(in_step, range(3)))
    for seed, (weights, _) in enumerate(results):
        np.testing.assert_equal(weights, run(seed)[0])


def test_more_steps_make_no_more_transfers(transfers):
    counts = []
    for batch_size in (23, 2):
        transfers.reset()
        run(epochs=1, batch_size=batch_size)
        counts.append((transfers.to_host, transfers.to_device))
    if transfers.counted:
        assert counts[0] == counts[1]


def test_only_a_progress_bar_prints(capsys):
    run(epochs=1)
    assert capsys.readouterr() == ("", "")
    pytest.importorskip("tqdm")
    run(epochs=2, progress=True)
    assert "epoch 2.0/2" in capsys.readouterr().err


@pytest.mark.slow
def test_a_hundred_thousand_steps_leave_nothing_behind():
    """One object left by every hundredth step would show."""
    net, rows = nn.Linear(2, 1), np.ones((5000, 2))

    def blocks():
        return {"blocks": sys.getallocatedblocks()}

    optimizer = optim.Adam(net.parameters())
    options = {"epochs": 21, "batch_size": 1, "evaluate": blocks}
    history = optim.train(net, lambda x: np.mean(net(x) ** 2), optimizer, (rows,), **options)
    assert history[-1]["blocks"] - history[0]["blocks"] < 1000

"""A checkpoint loses no work, and a resumed run is the run that was asked for."""

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections import Counter, deque, namedtuple
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import minigrad as mg
from minigrad import models, nn, optim
from tests.optim.test_training import LABELS, ROWS, at_step, interrupt
from tests.saved import make


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.npz"


def new_net(p=0.2, act=nn.Tanh):
    with mg.random.Generator(0):
        return nn.Sequential(nn.Linear(4, 3), act(), nn.Dropout(p), nn.Linear(3, 2))


def run(path, epochs, net=None, lr=0.1, data=(ROWS, LABELS), tap=lambda value: value, **options):
    net = new_net() if net is None else net
    with mg.random.Generator(0):
        optim.train(
            net,
            lambda x, y: tap(nn.cross_entropy(net(x), y)),
            options.pop("optimizer", None) or optim.SGD(net.parameters(), lr),
            data,
            epochs=epochs,
            **{"checkpoint": path, "resume": True, "batch_size": 10} | options,
        )
    return net.state_dict()


def never(value):
    raise AssertionError("training began")


def test_earlier_work_is_not_replaced(path):
    run(path, 2)
    before = path.read_bytes()
    with pytest.raises(FileExistsError, match="resume=True"):
        run(path, 1, resume=False)
    assert path.read_bytes() == before
    mg.save(new_net(), path)
    with pytest.raises(ValueError, match="not a checkpoint"):
        run(path, 1)
    assert isinstance(mg.load(path), nn.Sequential)


def test_an_empty_file_and_a_path_from_home_will_do(path, monkeypatch):
    monkeypatch.setenv("HOME", str(path.parent))
    path.touch()
    run("~/run.npz", 1, resume=False)
    run("~/run.npz", 1, tap=never)
    assert list(path.parent.iterdir()) == [path]


def test_what_cannot_be_written_is_found_before_training(path):
    path.touch()
    for unwritable in (path / "below_a_file.npz", path.parent):
        with pytest.raises(OSError, match="cannot write the checkpoint"):
            run(unwritable, 1, tap=never)
    net = new_net()
    net.lock = object()
    with pytest.raises(TypeError, match="lock"):
        run(path, 1, net, tap=never)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"data": (ROWS[::-1], LABELS)}, "data of checksum"),
        ({"data": (ROWS, 1 - LABELS)}, "data of checksum"),
        ({"settings": {"weight": 2}}, "weight 1, not 2"),
        ({"settings": {}}, "weight 1, not None"),
        ({"net": new_net(p=0.5)}, r"model\.2\.p 0.2, not 0.5"),
        ({"net": new_net(act=nn.ReLU)}, r"model\.1 'Tanh', not 'ReLU'"),
        ({"keep": {"more": nn.Tanh()}}, "has no more"),
    ],
)
def test_another_run_is_refused_by_name_and_changes_nothing(path, change, words):
    run(path, 1, settings={"weight": 1})
    options = {"net": new_net(), "settings": {"weight": 1}} | change
    with pytest.raises(ValueError, match=f"cannot resume.*{words}"):
        run(path, 2, **options)
    assert_equal(options["net"].state_dict(), new_net().state_dict())


def test_a_changed_learning_rate_takes_effect(path):
    rates = [0.1, 0.01, 0.01, 0.1]
    for epoch, lr in enumerate(rates, start=1):
        resumed = run(path, epoch, lr=lr)
    assert_equal(resumed, run(None, 4, lr=1, schedule=lambda t: rates[int(4 * t)], resume=False))


def test_a_learning_rate_that_training_changed_comes_from_the_file(path):
    def halving(path, epochs):
        net = new_net()
        optimizer = optim.SGD(net.parameters(), 0.5)

        def halve():
            optimizer.param_groups[0]["lr"] /= 2

        return run(path, epochs, net, optimizer=optimizer, after_step=halve)

    halving(path, 1)
    assert_equal(halving(path, 2), halving(path.with_name("unbroken.npz"), 2))


def test_a_changed_learning_rate_takes_effect_on_a_file_of_format_1(path):
    def trained(epochs, lr):
        shutil.copy(make.FOLDER / "checkpoint.npz", path)
        net = make.new_net()["net"]
        make.train(
            net, optim.Adam(net.parameters(), lr), epochs=epochs, checkpoint=path, resume=True
        )
        return net[-1].weight.numpy()

    assert_equal(trained(3, 0.0), trained(2, 0.1))


def test_a_models_new_default_rate_leaves_that_of_format_1_alone(path):
    def rate(**options):
        shutil.copy(make.FOLDER / "runs" / "dae.npz", path)
        model = make.MODELS["dae"][0]()
        options |= {"epochs": 3, "batch_size": 4, "checkpoint": path, "resume": True}
        model.fit_with(models.Recipe(lr=0.5), make.X, **options)
        return mg.load(path)["optimizer"]["param_groups"][0]["lr"]

    assert [rate(), rate(lr=0.25)] == [0.003, 0.25]


def test_the_objects_of_an_interrupted_run_resume_it(path):
    """Their counters are ahead of the file, which must not pass for a changed setting."""
    net = new_net()
    options = {"optimizer": optim.Adam(net.parameters()), "stop": optim.EarlyStopping(net, "loss")}
    with pytest.raises(KeyboardInterrupt):
        run(path, 3, net, tap=at_step(5, interrupt), **options)
    other = new_net()
    unbroken = run(None, 3, other, optimizer=optim.Adam(other.parameters()), resume=False)
    assert_equal(run(path, 3, net, **options), unbroken)
    with pytest.raises(ValueError, match=r"stop\.mode"):
        run(path, 4, net, **options | {"stop": optim.EarlyStopping(net, "loss", mode="max")})


def test_the_work_of_a_write_does_not_grow_with_the_epochs(path):
    """The header is what is encoded value by value."""

    def entries(epochs):
        run(path, epochs)
        with np.load(path) as archive:
            return json.dumps(json.loads(archive["minigrad"].tobytes())).count(",")

    assert entries(2) == entries(12)


@pytest.mark.parametrize("whole_net_in_eval_mode", [False, True])
def test_a_frozen_layer_stays_in_eval_mode(whole_net_in_eval_mode):
    net, modes = nn.Sequential(nn.BatchNorm1d(4), new_net()), set()
    (net if whole_net_in_eval_mode else net[0]).eval()
    net[0].requires_grad_(False)
    options = {"evaluate": dict, "after_step": lambda: modes.add(net[1][2].training)}
    run(None, 2, net, resume=False, **options)
    assert_allclose(net[0].running_mean.numpy(), 0)
    assert modes == {True}


def test_a_schedule_does_not_outlast_its_run():
    optimizer = optim.SGD((net := new_net()).parameters())
    run(None, 1, net, optimizer=optimizer, schedule=optim.linear_decay(), resume=False)
    assert optimizer.lr_scale == 1

    def halve(history):
        optimizer.lr_scale /= 2

    run(None, 2, net, optimizer=optimizer, stop=halve, resume=False)
    assert optimizer.lr_scale == 0.25


def test_a_state_of_another_algorithm_is_refused():
    params = list(new_net().parameters())
    adam = optim.Adam(params)
    for name in ("maximize", "decoupled_weight_decay", "unheard_of"):
        state = adam.state_dict()
        state["param_groups"][0] |= {name: True, "foreach": True}
        with pytest.raises(ValueError, match=f"{name}=True"):
            adam.load_state_dict(state)
    with pytest.raises(ValueError, match="decoupled_weight_decay=False"):
        optim.AdamW(params).load_state_dict(adam.state_dict())
    with pytest.raises(ValueError, match="maximize"):
        optim.SGD([{"params": params, "maximize": True}])


Pair = namedtuple("Pair", "total label")


def count_in(array):
    array += 1
    return array.sum()


def grow(container, add):
    add(len(container))
    return sum(container)


def tally(counter):
    counter.update("a")
    return counter["a"]


# By kind: how to make some state, and how to advance it and read a number from it.
STATES = {
    "generator": (lambda: np.random.default_rng(0), lambda rng: rng.normal()),
    "array": (lambda: np.zeros(2), count_in),
    "view": (lambda: np.zeros(4)[::2], count_in),
    "tensor": (lambda: mg.zeros(2), lambda tensor: count_in(tensor.edit())),
    "list": (list, lambda items: grow(items, items.append)),
    "set": (set, lambda items: grow(items, items.add)),
    "deque": (lambda: deque(maxlen=50), lambda items: grow(items, items.append)),
    "counter": (Counter, tally),
}
HOLDERS = {
    "bare": lambda state: state,
    "tuple": lambda state: (state,),
    "nested": lambda state: {"a": [Pair(state, "label")]},
    "namespace": lambda state: SimpleNamespace(state=state),
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("kind", STATES)
def test_what_is_kept_comes_back_in_place(path, kind, holder):
    def drawn(path, epochs):
        make_state, advance = STATES[kind]
        state, values = make_state(), []
        keep = {"mine": HOLDERS[holder](state)}
        run(path, epochs, keep=keep, on_progress=lambda done: values.append(advance(state)))
        return values

    assert drawn(path, 1) + drawn(path, 2) == drawn(path.with_name("unbroken.npz"), 2)


@pytest.mark.parametrize("ones", [np.ones, mg.ones])
def test_an_array_that_training_only_started_from_is_not_overwritten(path, ones):
    def decayed(path, epochs):
        start = ones(2)
        state = {"average": start}
        step = lambda done: state.update(average=state["average"] / 2 + start)  # noqa: E731
        run(path, epochs, keep={"state": state}, on_progress=step)
        return mg.raw(start), mg.raw(state["average"])

    for epochs in (1, 2, 3):
        resumed = decayed(path, epochs)
    assert_equal(resumed, decayed(path.with_name("unbroken.npz"), 3))


@pytest.mark.parametrize(
    "value",
    [3, (np.ones(1), 2.0), np.broadcast_to(1.0, 2), never, [np.random.default_rng().normal]],
    ids=["number", "number in a tuple", "read-only array", "function", "method"],
)
def test_what_cannot_come_back_in_place_is_refused_before_training(path, value):
    with pytest.raises(TypeError, match=r"a checkpoint cannot .* mine"):
        run(path, 1, keep={"mine": value}, tap=never)


def test_buffers_resume_whether_written_in_place_or_assigned_anew(path):
    def trained(path, epochs):
        net = nn.Sequential(new_net(), nn.BatchNorm1d(2))
        net[1].total, held = mg.zeros(2), net[1].running_mean
        add = lambda done: setattr(net[1], "total", net[1].total + held)  # noqa: E731
        return run(path, epochs, net, on_progress=add), held.numpy()

    trained(path, 1)
    assert_equal(trained(path, 2), trained(path.with_name("unbroken.npz"), 2))


def test_the_seed_of_a_kept_numpy_generator_is_compared_if_both_runs_chose_one(path):
    def with_seed(seed, epochs, path=path):
        run(path, epochs, keep={"mine": np.random.default_rng(seed)})

    with_seed(0, 1)
    with_seed(None, 2)
    with pytest.raises(ValueError, match=r"mine\.seed 0, not 1"):
        with_seed(1, 3)
    with_seed(0, 3)
    for epochs in (1, 2):
        with_seed(None, epochs, path.with_name("unseeded.npz"))


def test_the_advice_for_a_namespace_and_a_random_state_works(path):
    with pytest.raises(TypeError, match="default_rng"):
        run(path, 1, keep={"mine": np.random.RandomState(0)})
    with pytest.raises(TypeError, match=r"keep vars\(\)"):
        run(path, 1, keep={"mine": argparse.Namespace()})
    first, second = argparse.Namespace(n=0), argparse.Namespace(n=0)
    run(path, 1, keep={"mine": vars(first)}, on_progress=lambda done: setattr(first, "n", 7))
    run(path, 2, keep={"mine": vars(second)})
    assert second.n == 7


def test_a_kept_array_of_another_shape_is_refused(path):
    run(path, 1, keep={"mine": np.zeros(2)})
    with pytest.raises(ValueError, match="mine has another type, shape"):
        run(path, 2, keep={"mine": np.zeros(3)}, tap=never)


BITS = np.eye(6, dtype=np.float32)


@pytest.mark.parametrize(
    ("setting", "first", "second"),
    [("seed", 0, 1), ("head_start", 0.1, 3.0), ("mask_noise", 1 / 3, 2.0)],
)
def test_a_model_with_another_setting_is_refused(path, setting, first, second):
    def fit(value, epochs):
        model = models.Tagger([6, 3, 2], **{setting: value})
        return model.fit(BITS, epochs=epochs, checkpoint=path, resume=True)

    fit(first, 1)
    with pytest.raises(ValueError, match=rf"{setting} {str(first)[:5]}\d*, not {second}"):
        fit(second, 2)
    assert len(fit(first, 2).history) == 2


@pytest.mark.parametrize("other", [None, 0.25])
def test_another_leak_is_refused(path, other):
    def with_leak(leak):
        return nn.Sequential(nn.RNNCell(4, 2, leak=leak))

    run(path, 1, with_leak(0.5))
    with pytest.raises(ValueError, match=r"leak \[0.5, 0.5\], not"):
        run(path, 2, with_leak(other))
    assert run(path, 2, with_leak(0.5))["0.leak"].tolist() == [0.5, 0.5]


def test_the_global_seed_is_compared_and_a_program_without_one_resumes(path, monkeypatch):
    def fit(seed, epochs, path=path):
        monkeypatch.setattr(mg.random._thread, "default", None)  # as in a new process
        if seed is not None:
            mg.seed(seed)
        model = models.Tagger([6, 3, 2]).with_class_head(2)
        return model.fit(BITS, epochs=epochs, checkpoint=path, resume=True).history

    assert fit(None, 1)[0] == fit(None, 2)[0]
    with pytest.raises(ValueError, match="seed None, not 5"):
        fit(5, 2)
    seeded = path.with_name("seeded.npz")
    assert fit(5, 1, seeded)[0] == fit(None, 2, seeded)[0]
    with pytest.raises(ValueError, match="seed 5, not 6"):
        fit(6, 2, seeded)


def with_activation(function):
    net = new_net()
    net[1].function = function
    return net


def scaling(factor):
    return lambda x: factor * x


@pytest.mark.parametrize(
    ("make_first", "second"),
    [
        (lambda: np.tanh, mg.relu),
        (lambda: [np.tanh], [mg.relu]),
        (lambda: lambda x: x + x, lambda x: x * x),
        (lambda: scaling(2), scaling(3)),
        (lambda: partial(nn.leaky_relu, negative_slope=0.1), partial(nn.leaky_relu)),
    ],
)
def test_another_function_is_refused(path, make_first, second):
    run(path, 1, with_activation(make_first()))
    with pytest.raises(ValueError, match=r"made with model\.1\.function"):
        run(path, 2, with_activation(second), tap=never)
    run(path, 2, with_activation(make_first()))


def test_the_refusal_of_a_function_names_a_way_out_that_works(path, monkeypatch):
    run(path, 1, with_activation(scaling(1)))
    with pytest.raises(ValueError, match=r"_settings = \('function',\)"):
        run(path, 2, with_activation(scaling(2)))
    monkeypatch.setattr(nn.Tanh, "_settings", ("function",))
    net = with_activation(scaling(2))
    run(path, 2, net)
    assert net[1].function(1) == 2


def test_a_function_among_the_settings_is_compared(path):
    run(path, 1, settings={"activation": np.tanh})
    with pytest.raises(ValueError, match="activation tanh, not relu"):
        run(path, 2, settings={"activation": mg.relu})


def test_a_function_that_training_replaced_is_reported(path):
    net = with_activation(np.tanh)
    run(path, 1, net, on_progress=lambda done: setattr(net[1], "function", mg.relu))
    with pytest.warns(RuntimeWarning, match=r"model\.1\.function to relu"):
        run(path, 2, with_activation(np.tanh))


def test_a_users_class_does_not_resume_its_built_in_namesake(path):
    run(path, 1)
    with pytest.raises(ValueError, match=r"but a minigrad\.nn\.Tanh was saved"):
        run(path, 2, new_net(act=type("Tanh", (nn.ReLU,), {"__module__": __name__})))


def test_a_second_run_in_this_process_is_refused_while_the_first_lasts(path):
    refusals = []

    def second_run():
        with pytest.raises(BlockingIOError, match="another run") as refusal:
            run(path, 5, tap=never)
        refusals.append(refusal)
        return {}

    run(path, 2, evaluate=second_run)
    assert len(refusals) == 2 and list(path.parent.iterdir()) == [path]


def test_a_killed_search_does_not_leave_its_file_locked(path):
    program = (
        "import sys; from minigrad import optim\n"
        "def wait(x): print(flush=True); input()\n"
        "optim.search(wait, {'x': [1]}, trials=1, checkpoint=sys.argv[1])"
    )
    search = partial(optim.search, lambda x: x, {"x": [1]}, trials=1, checkpoint=path, resume=True)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, path], **pipes) as other:
        try:
            assert other.stdout.readline()
            for second in (search, partial(run, path, 1)):
                with pytest.raises(BlockingIOError, match="another run"):
                    second()
        finally:
            other.kill()
    assert search().best.value == 1
    assert os.listdir(path.parent) == [path.name]

"""A checkpoint loses no work, and a resumed run is the run that was asked for."""

import json
import shutil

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

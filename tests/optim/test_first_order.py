"""Optimisers, schedules, constraints and early stopping. PyTorch's paths are in crosscheck/."""

import math
import pickle

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim

OPTIMIZERS = [
    (optim.SGD, {"lr": 0.05, "momentum": 0.9, "nesterov": True}),
    (optim.SGD, {"lr": 0.05, "momentum": 0.9, "dampening": 0.1}),
    (optim.Adam, {"lr": 0.1}),
    (optim.AdamW, {"lr": 0.1, "amsgrad": True, "weight_decay": 1e-4}),
    (optim.RMSprop, {"lr": 0.02}),
    (optim.RMSprop, {"lr": 0.01, "centered": True, "momentum": 0.5}),
]
each_optimizer = pytest.mark.parametrize(("kind", "options"), OPTIMIZERS)


def parameter(values, dtype=np.float64):
    return mg.tensor(values, dtype, requires_grad=True)


def descend(optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        sum(np.square(p - 1).sum() for p in optimizer.parameters()).backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        (optim.SGD, {"weight_decay": 0.5}, 3 - 0.1 * 5.5),
        (optim.SGD, {"momentum": 0.5, "nesterov": True}, 3 - 0.1 * 6),
        (optim.Adam, {}, 3 - 0.1),
        (optim.AdamW, {"weight_decay": 0.5}, 3 * 0.95 - 0.1),
        (optim.RMSprop, {"alpha": 0.75}, 3 - 0.1 * 2),
    ],
)
def test_the_first_step_by_hand(kind, options, expected):
    p = parameter(3.0)
    descend(kind([p], lr=0.1, **options), 1)
    assert p.item() == pytest.approx(expected)


@each_optimizer
def test_finds_the_minimum_in_place_and_on_the_device(kind, options, transfers):
    p = parameter([3, -0.5], np.float32)
    memory = p.data
    descend(kind([p], **options), 130)
    if transfers.counted:
        assert transfers.to_host == 0
    assert p.data is memory
    np.testing.assert_allclose(p.numpy(), 1, atol=0.02)
    assert p.grad.dtype == np.float32


@each_optimizer
def test_saved_state_continues_bit_for_bit(kind, options, tmp_path, device):
    first = kind([parameter([3, -2])], **options)
    first.add_param_group({"params": parameter(5.0), "lr": 0.003})
    descend(first, 3)
    mg.save(first, tmp_path / "optimizer.npz")
    rebuilt = kind([{"params": parameter(p.numpy())} for p in first.parameters()])
    rebuilt.load_state_dict(first.state_dict())
    ends = []
    for each in (
        mg.load(tmp_path / "optimizer.npz"),
        pickle.loads(pickle.dumps(first)),
        rebuilt,
        first,
    ):
        descend(each, 3)
        ends.append([p.tolist() for p in each.parameters()])
    assert ends[1:] == ends[:-1]


@each_optimizer
def test_a_gradient_set_by_hand_may_be_an_array(kind, options):
    ours, theirs, given = parameter([1, 2]), parameter([1, 2]), np.array([3.0, -4.0])
    ours.grad, theirs.grad = given, mg.tensor(given)
    for p in (ours, theirs):
        optim.clip_grad_norm_(p, 1.0)
        kind([p], **options).step()
    assert ours.tolist() == theirs.tolist() != [1, 2] and given.tolist() == [3, -4]
    ours.grad = np.ones(1)
    with pytest.raises(ValueError, match=r"shape \(2,\) has a .grad of \(1,\)"):
        kind([ours], **options).step()


def test_zeroed_gradients_let_momentum_carry_on():
    p = parameter([0.0])
    optimizer = optim.SGD([p], lr=1, momentum=0.5)
    p.sum().backward()
    for set_to_none, expected in [(False, -1), (True, -1.5), (False, -1.5), (True, -1.5)]:
        optimizer.step()
        optimizer.zero_grad(set_to_none)
        assert p.item() == expected


@pytest.mark.parametrize("lr", [math.inf, math.nan, "1e-3", None])
def test_a_setting_must_be_a_finite_number(lr):
    with pytest.raises(ValueError, match="lr must be a finite number"):
        optim.Adam([parameter([0.0])], lr=lr)


def test_a_state_that_does_not_fit_changes_nothing():
    def stepped(kind, *shapes):
        optimizer = kind([parameter(np.zeros(shape)) for shape in shapes])
        descend(optimizer, 1)
        return optimizer

    adam = stepped(optim.Adam, 2)
    before = adam.state_dict()
    for other, message in [
        (stepped(optim.Adam, 3), "shape"),
        (stepped(optim.Adam, 2, 2), "groups hold"),
        (stepped(optim.SGD, 2), "another optimiser"),
    ]:
        with pytest.raises(ValueError, match=message):
            adam.load_state_dict(other.state_dict())
    np.testing.assert_equal(adam.state_dict(), before)


def test_state_follows_a_model_to_another_device(gpu):
    net = nn.Linear(2, 2, device="cpu")
    optimizer = optim.Adam(net.parameters())
    descend(optimizer, 1)
    net.to(gpu)
    descend(optimizer, 1)
    assert optimizer.state[0]["exp_avg"].device == gpu


@pytest.mark.parametrize(("kind", "options"), [OPTIMIZERS[0], OPTIMIZERS[2]])
def test_a_dead_units_averages_never_turn_subnormal(kind, options):
    p = parameter([3], np.float32)
    optimizer = kind([p], **options)
    descend(optimizer, 1)
    p.grad = mg.zeros(1)
    with np.errstate(under="raise"):
        for _ in range(1000):  # 0.9¹⁰⁰⁰ is far below the smallest normal float32
            optimizer.step()
    state = optimizer.state[0]
    assert state.get("exp_avg", state.get("momentum_buffer")).item() == 0


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (optim.linear_decay(0.5), [1, 1, 1, 0.5, 0]),
        (optim.linear_decay(warmup=0.5), [0, 0.5, 1, 0.5, 0]),
        (optim.cosine_decay(), [1, (1 + 0.5**0.5) / 2, 0.5, (1 - 0.5**0.5) / 2, 0]),
        (optim.cosine_decay(0.2, warmup=0.5), [0, 0.5, 1, 0.6, 0.2]),
        (optim.exponential_decay(1e-4), [1, 0.1, 0.01, 1e-3, 1e-4]),
        (optim.step_decay(), [1, 1, 0.1, 0.01, 0.01]),
    ],
)
def test_schedule(schedule, expected):
    np.testing.assert_allclose([schedule(i / 4) for i in range(5)], expected, atol=1e-15)


def test_clipping_an_exploded_gradient_keeps_its_direction(transfers):
    a, b, unused = (parameter([0], np.float32) for _ in range(3))
    (3e30 * a - 4e30 * b).backward()
    norm = optim.clip_grad_norm_([a, b, unused], 10)
    optim.clip_grad_value_(b, 7)
    if transfers.counted:
        assert transfers.to_host == 0
    assert [norm.item(), a.grad.item(), b.grad.item()] == pytest.approx([5e30, 6, -7])


def test_max_norm_shrinks_only_the_units_that_exceed_it(transfers):
    weight, bias = parameter([[3, 4], [0.3, 0.4], [0, 0]]), parameter([9, 9, 9])
    optim.max_norm_([weight, bias], 1)
    if transfers.counted:
        assert transfers.to_host == 0
    np.testing.assert_allclose(weight.numpy(), [[0.6, 0.8], [0.3, 0.4], [0, 0]])
    assert bias.tolist() == [9, 9, 9]
    optim.max_norm_(weight, 0.5, dim=1)
    np.testing.assert_allclose(np.linalg.norm(weight.numpy(), axis=0), 0.5)


def test_penalties():
    p = parameter([3, -4, 0])
    total = optim.l1_penalty(p) + 10 * optim.l2_penalty([p])
    total.backward()
    assert (total.item(), p.grad.tolist()) == (257, [61, -81, 0])


def train_until_stopped(epochs=50, sign=1, **options):
    """The weight climbs by 1 in each epoch, and validation likes it best at 3."""
    net = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(net.weight)
    stop = optim.EarlyStopping(net, "score", patience=2, mode="min" if sign > 0 else "max")
    history = optim.train(
        net,
        lambda x: -net(x).sum(),
        optim.SGD(net.parameters(), 1),
        (np.ones((1, 1)),),
        epochs=epochs,
        evaluate=lambda: {"score": sign * abs(net.weight.item() - 3)},
        stop=stop,
        **options,
    )
    stop.restore_best()
    return len(history), stop.best_epoch, net.weight.item()


@pytest.mark.parametrize("sign", [1, -1])
def test_early_stopping_restores_the_best_epoch(sign, device):
    assert train_until_stopped(sign=sign) == (5, 3, 3)
    assert train_until_stopped(epochs=2, sign=sign) == (2, 2, 2)


@pytest.mark.parametrize("interrupted_after", [2, 3, 4, 5])
def test_early_stopping_survives_a_resume(interrupted_after, tmp_path):
    train_until_stopped(interrupted_after, checkpoint=tmp_path / "run.npz")
    assert train_until_stopped(checkpoint=tmp_path / "run.npz", resume=True) == (5, 3, 3)


def test_a_small_gain_or_a_nan_is_no_improvement():
    stop = optim.EarlyStopping(nn.Linear(1, 1), patience=2, min_delta=0.1)
    history = [{"validation_loss": value} for value in [1, 0.5, math.nan, 0.45]]
    assert [stop(history[:n]) for n in (1, 2, 3, 4)] == [False, False, False, True]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: optim.SGD([p], lr=-1), "lr must not be negative"),
        (lambda p: optim.SGD([p], nesterov=True), "nesterov"),
        (lambda p: optim.SGD([]), "no parameters"),
        (lambda p: optim.SGD([p]).add_param_group({"params": p}), "twice"),
        (lambda p: optim.Adam([p], betas=(0.9, 1)), "betas"),
        (lambda p: optim.RMSprop([p], alpha=1), "alpha"),
        (lambda p: optim.clip_grad_norm_(p, -1), "max_norm"),
        (lambda p: optim.clip_grad_norm_(iter([]), 1), "no parameters"),
        (lambda p: optim.max_norm_(p, 0), "max_norm"),
        (lambda p: optim.step_decay([30, 60]), "fractions"),
        (lambda p: optim.exponential_decay(0), "final"),
        (lambda p: optim.cosine_decay(warmup=5), "warmup"),
        (lambda p: optim.EarlyStopping(nn.ReLU())([{"loss": 1}]), "has only"),
        (lambda p: optim.EarlyStopping(nn.ReLU(), mode="low"), "mode"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(parameter([1.0]))

"""An index that is out of bounds is NumPy's IndexError on the GPU too, where CuPy would wrap it."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.arrays import devices

X = np.arange(60.0).reshape(3, 4, 5)
MASK = np.arange(12).reshape(3, 4) < 2


def assigned(x, i):
    x[:, i] = -1.0
    return x


def increased(x, i):
    x[:, i] += 1.0
    return x


def added_at(x, i):
    np.add.at(x, (slice(None), i), 1.0)
    return x


def subtracted_at(x, i):
    np.subtract.at(x, (slice(None), i), 1.0)
    return x


# Each takes two positions along an axis of this size.
USES = {
    "first axis": (3, lambda x, i: x[i]),
    "after a slice": (4, lambda x, i: x[:, i]),
    "after an ellipsis": (5, lambda x, i: x[..., i]),
    "among new axes": (4, lambda x, i: x[None, ..., i, None, :]),
    "second of two arrays": (5, lambda x, i: x[[0, 1], :, i]),
    "after a mask": (5, lambda x, i: x[MASK, i]),
    "take": (4, lambda x, i: np.take(x, i, axis=-2)),
    "flat take": (60, lambda x, i: np.take(x, i)),
    "take_along_axis": (5, lambda x, i: np.take_along_axis(x[0, 0], i, 0)),
    "delete": (4, lambda x, i: np.delete(x, i, 1)),
    "assignment": (4, assigned),
    "+=": (4, increased),
    "add.at": (4, added_at),
    "subtract.at": (4, subtracted_at),
}
INDEX_KINDS = {"host": np.array, "device": devices.asarray, "tensor": mg.tensor}


@pytest.mark.parametrize("kind", INDEX_KINDS)
@pytest.mark.parametrize("name", USES)
def test_an_index_is_valid_from_minus_n_to_n_minus_one(device, name, kind):
    (size, use), as_index = USES[name], INDEX_KINDS[kind]
    ends = np.array([-size, size - 1])
    np.testing.assert_array_equal(use(mg.tensor(X), as_index(ends)).numpy(), use(X.copy(), ends))
    for bad in size, -size - 1:
        x = mg.tensor(X)
        with pytest.raises(IndexError, match=f"index {bad} is out of bounds .* size {size}"):
            use(x, as_index(np.array([0, bad])))
        np.testing.assert_array_equal(x.numpy(), X)


@pytest.mark.parametrize(
    "index",
    [[3], range(4), ([0], 4), (np.int64(3), [0]), np.array(3), ([0], 0, 0, 0), (MASK[:2], [0])],
    ids=str,
)
def test_a_host_index_fails_at_once_even_where_checks_are_deferred(device, index):
    x = mg.tensor(X, requires_grad=True) * 1
    with nn.deferred_checks():
        with pytest.raises(IndexError):
            x[index]
        with pytest.raises(IndexError):
            x[index] = 0.0


def test_empty_indices_and_axes(device):
    assert mg.tensor(X)[[], [9]].shape == X[[], [9]].shape
    with nn.deferred_checks(), pytest.raises(IndexError):
        mg.zeros((0, 2))[mg.tensor([0])] = 1.0


@pytest.mark.parametrize("mode", ["wrap", "clip"])
def test_take_may_be_asked_to_accept_any_index(device, mode):
    taken = np.take(mg.tensor(X), mg.tensor([-70, 70]), mode=mode)
    np.testing.assert_array_equal(taken.numpy(), np.take(X, [-70, 70], mode=mode))


@pytest.mark.parametrize("name", ["after a slice", "take", "take_along_axis", "+=", "add.at"])
@pytest.mark.parametrize("transform", ["jit", "vmap", "jit of vmap"])
def test_jit_and_vmap_check_every_call_and_row(device, name, transform):
    size, use = USES[name]
    f, x, good = lambda x, i: use(x * 1, i), X, np.array([-size, size - 1])
    expected = f(x, good)
    if "vmap" in transform:
        f, x, good, expected = mg.vmap(f), *(np.stack([a, a]) for a in (x, good, expected))
    f = mg.jit(f) if "jit" in transform else f
    for _ in range(3):
        np.testing.assert_array_equal(f(mg.tensor(x), mg.tensor(good)).numpy(), expected)
    bad = good.copy()
    bad.flat[-1] = size
    with pytest.raises(IndexError, match=f"index {size} is out of bounds"):
        f(mg.tensor(x), mg.tensor(bad))


@pytest.mark.parametrize("wrap", [lambda f: f, mg.jit], ids=["plain", "jit"])
def test_a_deferred_check_waits_for_nothing_and_forgets_nothing(transfers, wrap):
    x, read = mg.tensor(X), wrap(lambda x, i: x[:, i])
    with pytest.raises(IndexError, match=r"index -5 .* axis 1"), nn.deferred_checks():
        for positions in [0, 1], [2, 3], [0, -5], [3, 3]:
            read(x, mg.tensor(positions))
        waits = transfers.to_host
    if transfers.counted:
        assert waits == 0


def test_what_is_known_to_be_in_bounds_is_not_checked(no_card, transfers):
    x, embedding = mg.tensor(X, requires_grad=True), nn.Embedding(4, 2)
    total = np.sort(x).sum() + x[[0, 2]].sum() + np.take(x, [1]).sum() + embedding([3]).sum()
    v = x[0, 0]
    (total + np.diag(v).sum() + np.interp(v, v, v).sum()).backward()
    mg.jacobian(np.tanh)(v)
    assert transfers.to_host == 0


def test_training_on_a_bad_index_fails_before_it_saves(device, tmp_path):
    net, path = nn.Linear(2, 3), tmp_path / "run.npz"
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        optim.train(
            net,
            lambda rows: net.weight[rows].sum(),
            optim.SGD(net.parameters()),
            (np.array([0, 3]),),
            epochs=1,
            checkpoint=path,
        )
    assert not path.exists()

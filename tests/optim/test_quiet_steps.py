"""Between a built-in model's steps nothing looks, so they leave less behind. No result changes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from minigrad import models, optim
from minigrad.replay.recording import Recording
from tests.models.test_replay import steps  # noqa: F401 (a fixture)

BITS = np.random.default_rng(0).integers(0, 2, (70, 6)).astype(np.float32)
BRIEFLY = {"epochs": 3, "batch_size": 2}


def by_hand(schedule):
    """The same schedule as a user's function, after which every step is whole."""
    return lambda done: schedule(done)


@pytest.mark.parametrize("kind", [models.RBM, models.DAE])
def test_the_weights_and_the_last_gradients_are_those_of_whole_plain_steps(kind, steps):  # noqa: F811
    late = optim.linear_decay(0.5)  # which first changes in the middle of an epoch
    quiet = kind(6, 3, seed=0).fit(BITS, schedule=late, **BRIEFLY)
    whole = kind(6, 3, seed=0).fit(BITS, schedule=by_hand(late), jit=False, **BRIEFLY)
    assert steps[-1].replays > 90
    for ours, theirs in zip(quiet.parameters(), whole.parameters(), strict=True):
        assert_allclose(ours.numpy(), theirs.numpy(), 1e-4, 1e-6)
        assert_allclose(ours.grad.numpy(), theirs.grad.numpy(), 1e-4, 1e-6)


def test_a_users_schedule_sees_the_gradients_and_may_change_the_state():
    def fitted(jit):
        dae, seen = models.DAE(6, 3, seed=0), []

        def schedule(done):
            seen.append(dae.visible_bias.grad is not None)
            dae.walkback = 1 + (done > 0.5)
            return 1.0

        dae.fit(BITS, schedule=schedule, jit=jit, **BRIEFLY)
        assert all(seen[1:])
        return dae.visible_bias.numpy()

    assert_allclose(fitted(None), fitted(False), 1e-4)


def test_a_change_between_epochs_is_noticed():
    def fitted(jit):
        rbm = models.RBM(6, 3, seed=0)
        return rbm.fit(BITS, stop=lambda _: setattr(rbm.sampler, "k", 3), jit=jit, **BRIEFLY)

    assert_allclose(fitted(None).weight.numpy(), fitted(False).weight.numpy(), 1e-4, 1e-6)


def test_the_state_is_checked_at_few_steps(monkeypatch):
    checks, real = [], Recording.still_holds
    monkeypatch.setattr(Recording, "still_holds", lambda self: checks.append(1) or real(self))
    models.DAE(6, 3).fit(BITS, **BRIEFLY)
    assert 3 <= len(checks) <= 15  # of 105 steps


def test_the_rbms_history_has_every_32nd_steps_loss_and_replay_computes_no_other(steps):  # noqa: F811
    rbm, losses = models.RBM(6, 3, seed=0), []
    loss = rbm.loss
    rbm.loss = lambda batch: losses.append(loss(batch)) or losses[-1]
    rbm.fit(BITS, epochs=1, batch_size=2, method="pcd", jit=False)
    assert rbm.history[0]["loss"] == pytest.approx((losses[2].item() + losses[34].item()) / 2)

    again = models.RBM(6, 3, seed=0).fit(BITS, epochs=1, batch_size=2, method="pcd")
    assert_array_equal(again.weight.numpy(), rbm.weight.numpy())
    assert {"log1p" in str(recording) for _, recording in steps[-1]._recordings} == {False, True}


@pytest.mark.parametrize("batch_size", [1, 7, 20])
def test_the_history_is_the_same_whoever_wrote_the_schedule(batch_size):
    def history(schedule):
        rbm = models.RBM(6, 3, seed=0).fit(BITS, epochs=2, batch_size=batch_size, schedule=schedule)
        return [record["loss"] for record in rbm.history]

    assert_allclose(history(optim.linear_decay()), history(by_hand(optim.linear_decay())), 0, 1e-4)


def test_a_callback_may_be_a_built_in_method():
    rbm, seen = models.RBM(6, 3), []
    sgd = optim.SGD(rbm.parameters(), lr=0.1)
    optim.train(rbm, rbm.loss, sgd, (BITS,), epochs=1, batch_size=35, on_progress=seen.append)
    assert seen == [0, 0.5]


def test_an_rbm_is_centred_on_its_data_though_initialize_is_overridden():
    class FromZero(models.RBM):
        def initialize(self, data):
            pass

    assert_allclose(FromZero(6, 3).fit(BITS, epochs=1).offsets[0].numpy(), BITS.mean(axis=0), 1e-6)

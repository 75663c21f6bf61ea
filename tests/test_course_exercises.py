"""Worked solutions to the exercises in examples/tutorial, with the answers that the lessons give.

`test_lesson_4_2_...` solves exercise 2 of lesson 4. Each starts by running its lesson, with any
edits that the exercise asks for, and then uses the lesson's variables.
"""

import itertools
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim, stochastic

pytestmark = pytest.mark.slow
TUTORIAL = Path(__file__).resolve().parents[1] / "examples" / "tutorial"


class Lesson:
    """A lesson's variables, after running it with `edits`, {old: new}, up to the text `until`."""

    def __init__(self, number, edits=None, until="plt.savefig"):
        (path,) = TUTORIAL.glob(f"{number:02}_*.py")
        source = path.read_text(encoding="utf-8")
        for old, new in (edits or {}).items():
            assert source.count(old) == 1
            source = source.replace(old, new)
        self.__name__ = "__main__"
        exec(source[: source.index(until)], vars(self))
        plt.close()


def test_lesson_1_1_exp():
    lesson = Lesson(1)

    def exp(x):
        return lesson.Value(np.exp(x.data), (x, lambda g: g * np.exp(x.data)))

    x = lesson.Value(lesson.points)
    slope = lesson.gradient(exp(lesson.sin(x)), x)
    assert np.allclose(slope, np.cos(x.data) * np.exp(np.sin(x.data)))


def test_lesson_1_2_a_million_paths_take_40_calls():
    counting = {"clock = ": "calls = []\nclock = ", "+ rule(g)": "+ rule(g); calls.append(rule)"}
    lesson = Lesson(1, counting, until="points = ")
    x = y = lesson.Value(1.0)
    for _ in range(20):
        y = y + y
    assert lesson.gradient(y, x) == 2**20
    assert len(lesson.calls) == 40


def test_lesson_2_1_gradients_add_up():
    lesson = Lesson(2)
    net, seen = lesson.net.eval(), []
    lesson.optimizer.zero_grad()
    for _ in range(2):
        nn.mse_loss(net(lesson.x), lesson.y).backward()
        seen.append(net[1].weight.grad.numpy().copy())
    assert seen[0].any() and np.allclose(seen[1], 2 * seen[0], atol=0)


def test_lesson_2_2_linear_layers_make_a_line():
    lesson = Lesson(2, {"(Bumps(1, 24)": "(nn.Linear(1, 24)"}, until="assert distance")
    line = np.polyval(np.polyfit(lesson.x[:, 0], lesson.y[:, 0], 1), lesson.grid)
    assert abs(lesson.fit - line).max() < 0.05 < lesson.distance


def test_lesson_3_1_softplus():
    softplus = mg.primitive(lambda a: np.logaddexp(0, a))
    softplus.vjp(lambda g, out, a: g * (1 - np.exp(-out)))
    assert mg.gradcheck(softplus, np.linspace(-5, 5, 7), order=2)


def test_lesson_3_2_a_rule_on_plain_arrays_has_a_wrong_derivative():
    lesson = Lesson(3, {"g * a / out": "g * a / mg.raw(out)"}, until="inputs = ")
    point = np.array([-1.0, 2.0]), np.array(0.5)
    assert mg.gradcheck(lesson.smooth_abs, *point, order=1)
    with pytest.raises(AssertionError):
        mg.gradcheck(lesson.smooth_abs, *point, order=2)


def test_lesson_4_1_free_energy_by_enumeration():
    lesson = Lesson(4)
    W, b, c, v = lesson.W.numpy(), lesson.b.numpy(), lesson.c.numpy(), lesson.data[3]
    h = np.array(list(itertools.product([0, 1], repeat=12)))
    energies = -h @ (v @ W) - b @ v - h @ c
    assert np.isclose(lesson.free_energy(v[None]).item(), -np.log(np.exp(-energies).sum()))


def test_lesson_4_2_one_gibbs_step_is_worse():
    lesson = Lesson(4, {"k=10": "k=1"}, until="best, independent")
    assert lesson.curve[-1] == pytest.approx(-3.1, abs=0.2)


def test_lesson_5_1_straight_through_is_unbiased_at_0():
    f = Lesson(5).f
    biases = [stochastic.audit(f, [a], "straight_through").bias[0] for a in (-1.0, 0.0, 1.0)]
    assert biases[0] < -0.01 and abs(biases[1]) < 1e-12 and biases[2] > 0.01


def test_lesson_5_2_leave_one_out():
    class LeaveOneOut(stochastic.ScoreFunction):
        min_samples = 2

        def signal(self, values, objective):
            others = (values.sum(axis=0) - values) / (objective.n_samples - 1)
            return values - others

    lesson = Lesson(5)
    ours = stochastic.audit(lesson.f, lesson.logits, LeaveOneOut(), n_samples=4)
    theirs = stochastic.audit(lesson.f, lesson.logits, "rloo", n_samples=4)
    assert np.allclose(ours.bias, 0) and np.allclose(ours.variance, theirs.variance)


def test_lesson_6_1_a_chain_that_cannot_get_everywhere():
    lesson = Lesson(6, until="joint = ")
    lesson.corruption = sum(np.roll(np.eye(10), shift, axis=1) for shift in (-2, 0, 2)) / 3
    joint = lesson.truth[:, None] * lesson.corruption
    limit = lesson.limit((joint / joint.sum(axis=0)).T)
    assert np.allclose(limit, np.array([2, 0, 22, 0, 1, 0, 14, 0, 12, 0]) / 51)


def test_lesson_6_2_the_most_probable_value_is_no_sample():
    lesson = Lesson(6)
    most_probable = np.eye(10)[lesson.joint.argmax(axis=0)]
    assert np.allclose(lesson.limit(most_probable), [0, 0, 0.6, 0, 0, 0, 0, 0.4, 0, 0])


def test_lesson_7_1_more_noise():
    lesson = Lesson(7, {"0.5, 0.7": "0.5, 1.0"})
    assert lesson.weight.item() == pytest.approx(0.2, abs=0.02)


def test_lesson_7_2_equal_groups_stay_equal():
    lesson = Lesson(7, {"[[0.45], [0.55]]": "[[0.5], [0.5]]"}, until="assert np.array_equal")
    assert np.allclose(lesson.masks, 0.5) and np.allclose(lesson.z, lesson.image.mean())


def test_lesson_8_1_a_penalty():
    penalised = {"np.mean((x @ w - y) ** 2)": "np.mean((x @ w - y) ** 2) + 0.5 * np.sum(w**2)"}
    lesson = Lesson(8, penalised, until="exact = ")
    x, y, recording = lesson.x, lesson.y, str(lesson.step)
    assert "matmul" in recording and "sum" not in recording and "reduce" not in recording
    assert np.allclose(lesson.path[-1], np.linalg.solve(x.T @ x + 15 * np.eye(2), x.T @ y))


def test_lesson_8_2_vmap_over_the_weights():
    lesson = Lesson(8)
    losses = mg.vmap(lesson.loss, in_axes=(0, None, None))
    looped = [lesson.loss(w, lesson.x, lesson.y) for w in lesson.path]
    assert np.allclose(losses(np.array(lesson.path), lesson.x, lesson.y), looped)


def test_lesson_9_1_a_bit_given_its_neighbours():
    x = np.array([[0, 0, 1, 1, 0, 1, 1, 1, 0], [0, 0, 0, 0, 0, 1, 1, 1, 1]]).T
    predicted = mg.sigmoid(Lesson(9).net(x)[4]).numpy()
    assert predicted == pytest.approx([0.64 / 0.68, 0.5], abs=0.03)


def test_lesson_9_2_nade():
    hidden = "np.where(rng.random(x.shape) < rng.random(x.shape[1]), 0.5, x)"
    lesson = Lesson(9, {"net(x), x)": f"net({hidden}), x)"})
    rng, gap, columns = lesson.rng, lesson.gap, np.arange(lesson.n_chains)
    x = lesson.chains.astype(float)
    x[gap] = 0.5
    for t in rng.permuted(np.tile(gap[:, None], len(columns)), axis=0):  # an order for each column
        x[t, columns] = rng.random(len(columns)) < mg.sigmoid(lesson.net(x)).numpy()[t, columns]
    assert lesson.distance(lesson.frequencies(x)) < 0.06


def test_lesson_10_1_a_penalty_for_each_weight():
    lesson = Lesson(10)
    each = lesson.unrolled(np.full(20, lesson.start))
    assert each.shape == (20,) and np.isclose(each.sum(), lesson.answers["unrolled"])


def test_lesson_10_2_t1t2():
    lesson = Lesson(10)
    w, _ = lesson.minimum(lesson.start)
    by_hand = -mg.grad(lesson.validation_loss)(w) @ (np.exp(lesson.start) * w)
    (found,) = optim.t1t2_hypergradient(*lesson.losses, [lesson.w], [lesson.hyper])
    assert np.isclose(found.item(), by_hand)
    assert 0 < by_hand / lesson.answers["implicit"] < 0.8

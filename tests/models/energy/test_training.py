"""What holds for every machine: gradients, centring, saving, resuming and devices."""

import pickle
import shutil

import numpy as np
import pytest

import minigrad as mg
from minigrad import data, models
from minigrad.models.energy.samplers import PCD
from tests.models.energy import oracle
from tests.models.energy.oracle import build, states, tiny
from tests.saved import make

SIZES = {"rbm": [6, 3], "general": [6, 2], "dbm": [6, 3, 2], "dbn": [6, 3, 7]}
ROWS = np.random.default_rng(0).random((23, 6))
every_kind = pytest.mark.parametrize("kind", SIZES)


@pytest.mark.parametrize(
    ("kind", "sizes"), [("rbm", [3, 2]), ("general", [3, 0]), ("general", [3, 2]), ("dbm", [3, 2])]
)
def test_the_loss_estimates_the_likelihood_gradient(kind, sizes):
    """Each entry is a difference of two means of 20,000 values in [0, 1]. Hoeffding: 10⁻⁶."""
    model, v = tiny(kind, sizes, scale=1), states(3)[[1, 6]]
    model.sampler = PCD(k=20, n_chains=20_000)
    found = oracle.flat_gradient(model, model.loss(np.repeat(v, 10_000, axis=0)))
    np.testing.assert_allclose(found, oracle.exact_gradient(model, v), atol=0.03)


def test_a_dbm_s_loss_estimates_the_gradient_of_its_bound():
    dbm, v = tiny("dbm", [2, 2, 2, 2], scale=1), states(2)[[1, 2]]
    dbm.sampler, dbm.inference_steps = PCD(k=20, n_chains=20_000), 50
    found = oracle.flat_gradient(dbm, dbm.loss(v))
    expected = []
    for parameter in dbm.parameters():
        for index in np.ndindex(parameter.shape):
            before = dbm.lower_bound(v).mean()
            parameter.edit()[index] += 1e-6
            expected.append((before - dbm.lower_bound(v).mean()) / 1e-6)
    np.testing.assert_allclose(found, expected, atol=0.03)


def flat(model):
    return np.concatenate([part.ravel() for part in oracle.quadratic_form(model)])


@pytest.mark.parametrize("gradient", ["centred", "enhanced"])
@pytest.mark.parametrize("kind", ["rbm", "general", "dbm"])
def test_a_centred_step_is_a_plain_step_in_centred_coordinates(kind, gradient):
    model, twin, v = tiny(kind, SIZES[kind]), tiny(kind, SIZES[kind]), ROWS > 0.5
    upper, start = oracle.quadratic_form(model)[0], flat(model)
    model.fit(v, epochs=1, lr=1, gradient=gradient)
    twin.fit(v, epochs=1, lr=1, gradient="plain")
    plain_step = flat(twin) - start

    mean = np.concatenate([offset.numpy() for offset in model.offsets])
    np.testing.assert_allclose(mean[:6], v.mean(axis=0))
    if gradient == "enhanced":  # the plain step of a bias is the data's mean less the model's
        mean = mean - plain_step[upper.size :] / 2

    def ordinary(theta):  # expand −(x − μ)ᵀU(x − μ) − bᵀx
        u = theta[: upper.size].reshape(upper.shape) * (upper != 0)
        return np.concatenate([u.ravel(), theta[upper.size :] - (u + u.T) @ mean])

    centred_step = mg.grad(lambda theta: ordinary(theta) @ plain_step)(start)
    np.testing.assert_allclose(flat(model) - start, ordinary(centred_step), atol=1e-12)


def test_the_hidden_offsets_are_running_means_kept_in_training_mode():
    rbm = tiny("rbm", [6, 3])
    expected = 0.99 * rbm.offsets[1].numpy() + 0.01 * rbm.transform(ROWS).mean(axis=0)
    rbm.loss(ROWS)
    rbm.eval().loss(ROWS)
    np.testing.assert_allclose(rbm.offsets[1].numpy(), expected)


@pytest.mark.parametrize("kind", ["rbm", "general", "dbm"])
def test_a_state_dict_holds_the_base_of_annealing(kind):
    model, copy = tiny(kind, SIZES[kind]), build(kind, SIZES[kind], dtype=np.float64)
    copy.load_state_dict(model.state_dict())
    assert copy.path().log_base_partition() == model.path().log_base_partition()


@pytest.mark.parametrize("kind", ["rbm", "general", "dbm"])
def test_fit_keeps_an_assigned_sampler(kind):
    model = build(kind, SIZES[kind])
    model.sampler = sampler = PCD(k=3, n_chains=7)
    assert model.fit(ROWS, epochs=1).sampler is sampler
    assert (sampler.k, len(sampler.chains)) == (3, 7)


@pytest.mark.parametrize("kind", [*SIZES, "pretraining"])
def test_each_frozen_parameter_stays_as_it_is(kind):
    name = "dbm" if kind == "pretraining" else kind
    for key, before in oracle.parameters(build(name, SIZES[name], seed=0)).items():
        model = build(name, SIZES[name], seed=0)
        dict(model.named_parameters())[key].requires_grad = False
        (model.pretrain if kind == "pretraining" else model.fit)(ROWS, epochs=1)
        np.testing.assert_array_equal(model.state_dict()[key], before)


def test_stacks_with_dotted_names_have_checkpoints_of_their_own(tmp_path):
    for name in ("run_lr0.1", "run_lr0.5", "run.npz"):
        build("dbn", SIZES["dbn"]).fit(ROWS, epochs=1, checkpoint=tmp_path / name, resume=True)
    expected = {f"{name}.{n}.npz" for name in ("run_lr0.1", "run_lr0.5", "run") for n in (1, 2)}
    assert {file.name for file in tmp_path.iterdir()} == expected


def test_a_stack_finds_files_of_format_1_whose_names_lost_a_suffix(tmp_path):
    for file in (make.FOLDER / "runs").glob("dbn.*"):
        shutil.copy(file, tmp_path)
    stored = mg.load(tmp_path / "dbn.1.npz")["history"]
    options = make.BRIEFLY | {"epochs": 3, "checkpoint": tmp_path / "dbn.ckpt", "resume": True}
    dbn = models.DBN([6, 3, 2], seed=99).fit(make.X, **options)
    assert dbn.history[0]["loss"] == stored[0]["loss"]


@every_kind
def test_saving_and_pickling_keep_the_chains_and_the_random_numbers(kind, tmp_path):
    model = build(kind, SIZES[kind], seed=0).fit(ROWS, epochs=1, method="tempering", n_chains=4)
    mg.save(model, tmp_path / "model.npz")
    copies = [mg.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))]
    for each in [model, *copies]:
        each.fit(ROWS, epochs=1, method="tempering", n_chains=4)
    expected = model.sample(3, steps=2)
    for copy in copies:
        np.testing.assert_equal(copy.state_dict(), model.state_dict())
        np.testing.assert_array_equal(copy.sample(3, steps=2), expected)


@pytest.mark.parametrize("method", ["cd", "pcd", "tempering"])
@pytest.mark.parametrize("kind", [*SIZES, "pretraining"])
def test_resuming_is_bit_for_bit(kind, method, tmp_path):
    def train(interrupt_at=None, **options):
        model, epochs = build(name, SIZES[name], seed=0), iter(range(9))

        def evaluate():
            if next(epochs) == interrupt_at:
                raise KeyboardInterrupt
            return {}

        fit = model.pretrain if kind == "pretraining" else model.fit
        return fit(
            ROWS, epochs=3, batch_size=10, method=method, k=(1, 3), evaluate=evaluate, **options
        )

    name, file = "dbm" if kind == "pretraining" else kind, tmp_path / "checkpoint.npz"
    with pytest.raises(KeyboardInterrupt):
        train(4 if kind in ("dbn", "pretraining") else 2, checkpoint=file)
    whole, resumed = train(), train(2, checkpoint=file, resume=True)  # at most 2 epochs are left
    np.testing.assert_equal(resumed.state_dict(), whole.state_dict())
    assert resumed.history == whole.history
    np.testing.assert_array_equal(resumed.sample(2, steps=2), whole.sample(2, steps=2))


@every_kind
def test_every_verb_on_every_device(kind, device):
    model = build(kind, SIZES[kind], seed=0)
    model.fit(ROWS, epochs=1, method="tempering", n_chains=2, gradient="enhanced")
    v, exact = ROWS[:3] > 0.5, model.log_partition()
    for options in {"method": "ais"}, {"method": "reverse_ais", "start": ROWS > 0.5}:
        assert model.log_partition(steps=20, **options) == pytest.approx(exact, abs=1)
    results = [model.log_likelihood(v), model.transform(v), model.sample(3, steps=2)]
    results.append(model.sample(3, steps=2, start=v[:2], means=True))
    results.append(model.impute(np.where(v, np.nan, 0), steps=2, means=True))
    if kind == "rbm":
        results += [model.pseudo_log_likelihood(v), model.mutual_information(v)]
    else:
        results.append(model.lower_bound(v))
    assert all(type(r) is np.ndarray and len(r) == 3 and np.isfinite(r).all() for r in results)
    assert all(p.device == device and p.dtype == np.float32 for p in model.parameters())
    np.testing.assert_allclose(model.to("cpu").log_likelihood(v), results[0], rtol=1e-4)
    model.to(device, np.float64).fit(np.where(ROWS < 0.1, np.nan, ROWS), epochs=1)


@pytest.mark.parametrize("method", ["cd", "pcd", "tempering"])
@every_kind
def test_a_step_makes_no_transfer(kind, method, transfers):
    counts = []
    for batch_size in (23, 8):
        model = build(kind, SIZES[kind], seed=0)
        transfers.reset()
        model.fit(ROWS, epochs=1, batch_size=batch_size, method=method)
        counts.append((transfers.to_host, transfers.to_device))
    if transfers.counted:
        assert counts[0] == counts[1]


@every_kind
def test_any_array_will_do_and_none_is_changed(kind):
    v = ROWS > 0.5
    frozen = np.asfortranarray(v, np.float32)
    frozen.flags.writeable = False
    results = []
    for rows in (v, v.astype(int), v.astype(float), v.tolist(), frozen):
        model = build(kind, SIZES[kind], seed=0).fit(rows, epochs=1, batch_size=11)
        model.loss(rows).backward()
        results.append(model.log_likelihood(rows[:1]))
    np.testing.assert_allclose(results, [results[0]] * 5, rtol=1e-5)


@pytest.mark.parametrize(
    ("kind", "sizes", "gain"),
    [
        ("general", [16, 0], 1),
        ("general", [16, 3], 1),
        ("dbm", [16, 8, 4], 0.7),
        ("dbn", [16, 8, 8], 1),
    ],
)
def test_the_defaults_learn(kind, sizes, gain):
    v = data.digits()[0].reshape(-1, 8, 8)[:, 2:6, 2:6].reshape(-1, 16) > 0.5
    model = build(kind, sizes, seed=0)
    before = model.fit(v, epochs=0).log_likelihood(v[:200]).mean() if kind != "dbn" else -11
    assert model.fit(v, epochs=12).log_likelihood(v[:200]).mean() > before + gain


def test_pretraining_gives_a_dbm_that_is_better_than_chance():
    v = data.digits()[0] > 0.5
    chance = models.DBM([64, 12, 6, 4]).fit(v, epochs=0).lower_bound(v).mean()
    dbm = models.DBM([64, 12, 6, 4], seed=0).pretrain(v, epochs=[15, 5, 5], method="pcd")
    assert dbm.lower_bound(v).mean() > chance + 3
    assert [epoch["layer"] for epoch in dbm.history] == [1] * 15 + [2] * 5 + [3] * 5


def test_pretraining_gives_a_middle_layer_half_of_each_rbm_s_input(monkeypatch):
    rbms = []

    def fit(rbm, rows, **options):
        rbm.load_state_dict(tiny("rbm", rbm.weight.shape, len(rbms)).state_dict())
        rbms.append(rbm)

    monkeypatch.setattr(models.RBM, "fit", fit)
    dbm = models.DBM([6, 3, 2], dtype=np.float64).pretrain(ROWS)
    lower, upper, path = (model.path() for model in (*rbms, dbm))
    v, h1, h2 = states(6)[9:11], states(3)[1:3], states(2)[1:3]
    average = (lower.summed.input(v) + upper.kept.input(h2)) / 2
    np.testing.assert_allclose(path.summed.input(np.hstack([v, h2])), average)
    # The outer layers keep the conditionals that they had in their RBMs.
    outer = [s.units.mean(s.input(h1)) for s in (lower.kept, upper.summed)]
    np.testing.assert_allclose(mg.sigmoid(path.kept.input(h1)), np.hstack(outer))


def test_deep_models_grown_from_an_rbm_start_at_its_likelihood():
    rbm, v = tiny("rbm", [3, 4]), states(3)
    dbm = models.DBM([3, 4, 9], dtype=np.float64).grow_from(rbm)
    np.testing.assert_allclose(dbm.lower_bound(v), rbm.log_likelihood(v), atol=1e-3)
    dbn = models.DBN([3, 4, 9], dtype=np.float64)
    dbn.rbms[0] = rbm
    dbn.fit(v, epochs=[0, 1], lr=0)
    np.testing.assert_allclose(dbn.lower_bound(v), rbm.log_likelihood(v), atol=1e-3)


def test_a_dbm_from_ordinary_rbms_keeps_the_first_and_halves_the_second():
    lower = models.RBM(6, 4, seed=0, dtype=np.float64).fit(ROWS, epochs=30, method="cd")
    upper = models.RBM(4, 3, seed=1, dtype=np.float64)
    upper.fit(lower.transform(ROWS), epochs=30, method="cd")
    dbm = models.DBM([6, 4, 3], dtype=np.float64).grow_from(lower, upper)
    (w, u), (_, c, d) = ([p.numpy() for p in group] for group in (dbm.weights, dbm.biases))
    v, h = (ROWS > 0.5) * 1.0, lower.transform(ROWS > 0.5)
    np.testing.assert_allclose(mg.sigmoid(v @ w + c + u @ dbm.offsets[2].numpy()), h)
    np.testing.assert_allclose(
        2 * (h @ u + d), h @ upper.weight.numpy() + upper.hidden_bias.numpy()
    )
    assert dbm.trained


@pytest.mark.parametrize(("sizes", "doubled"), [([6, 4, 3], True), ([6, 4, 600], False)])
def test_only_a_small_dbm_is_pretrained_with_doubled_ends(sizes, doubled):
    default, given, other = (
        models.DBM(sizes, seed=0).pretrain(ROWS, epochs=1, doubled=choice).weights[0].numpy()
        for choice in (None, doubled, not doubled)
    )
    assert np.array_equal(default, given) and not np.allclose(default, other)


def test_a_dbn_unrolls_into_a_copy_of_itself(device):
    dbn = build("dbn", SIZES["dbn"]).fit(ROWS, epochs=2)
    net, before = dbn.to_classifier(4), dbn.transform(ROWS)
    np.testing.assert_allclose(net[:-1](ROWS).numpy(), before, rtol=1e-5)
    assert net(ROWS).shape == (23, 4)
    net[0].weight.edit()[...] = 0
    np.testing.assert_array_equal(dbn.transform(ROWS), before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: models.RBM(3, 0), "n_hidden must be"),
        (lambda: models.RBM(3, 2, visible="poisson"), "unknown unit type"),
        (lambda: models.BoltzmannMachine(3, -1), "n_hidden must be"),
        (lambda: models.DBM([3]), "sizes must list"),
        (lambda: models.DBN([3, 0]), r"sizes\[1\] must be"),
        (lambda: models.DBN([6, 2, 2]).fit(ROWS, epochs=[1]), "each of 2 RBMs"),
        (lambda: models.DBM([6, 2]).pretrain(ROWS), "two hidden layers"),
        (lambda: models.DBM([6, 2, 2]).grow_from(models.RBM(6, 3)), "RBM of sizes"),
        (lambda: models.DBM([6, 2, 2]).transform(ROWS, layer=3), "layer must"),
        (lambda: models.RBM(6, 2).requires_grad_(False).fit(ROWS), "frozen"),
        (lambda: models.RBM(6, 2).sample(0), "n must be"),
        (lambda: models.RBM(6, 2).loss(mg.ones((2, 5))), "rows of 6"),
        (lambda: models.RBM(6, 2, visible="gaussian").pseudo_log_likelihood(ROWS), "binary"),
    ],
)
def test_clear_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()

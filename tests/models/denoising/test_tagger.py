import pickle

import numpy as np
import pytest

import minigrad as mg
from minigrad.models import Tagger, adjusted_mutual_information, top_k_error
from minigrad.models.denoising.tagger import BernoulliMixture, GaussianMixture

RNG = np.random.default_rng(0)
X = RNG.random((9, 6)) > 0.5
LABELS = np.array([[0, 1], [2, 2], [1, 0], *[[-1, -1]] * 6])
MASKS, MEANS = mg.softmax(RNG.normal(size=(3, 9, 6)), axis=0), RNG.random((3, 9, 6))
each_kind = pytest.mark.parametrize(
    ("output", "norm"), [("bernoulli", "batch"), ("gaussian", "layer")]
)


def tiny(output="bernoulli", norm="layer", seed=0, **options):
    return Tagger([6, 8, 5, 4], output=output, norm=norm, seed=seed, **options)


def shaken(output, norm, **options):
    """A new model's decoder outputs a constant, which would hide most mistakes."""
    model, rng = tiny(output, norm, dtype=np.float64, **options), np.random.default_rng(1)
    for parameter in model.parameters():
        parameter.edit()[...] += 0.3 * rng.normal(size=parameter.shape)
    return model


@each_kind
def test_masks_sum_to_one_for_any_number_of_groups_and_iterations(output, norm, device):
    model = tiny(output, norm).fit(X, epochs=2, batch_size=4)
    masks, means = model.group(X, n_groups=5, n_iterations=2)
    assert masks.shape == means.shape == (9, 2, 5, 6)
    assert masks.min() >= 0 and masks.std() > 0.01
    np.testing.assert_allclose(masks.sum(axis=2), 1, atol=1e-6)
    assert model.transform(X[:1].tolist()).shape == (1, 6)


@each_kind
def test_permuting_the_groups_permutes_the_output(output, norm):
    model, order = shaken(output, norm), [2, 0, 1]
    *_, first = model.iterate(X * 1.0, mg.tensor(MASKS), 3)
    *_, second = model.iterate(X * 1.0, mg.tensor(MASKS[order]), 3)
    for a, b in zip(first, second, strict=True):
        np.testing.assert_allclose(a.numpy()[order], b.numpy(), atol=1e-9)
        assert not np.allclose(a.numpy(), b.numpy())


def test_with_layer_normalisation_rows_are_independent():
    model = shaken("gaussian", "layer")
    *_, together = model.iterate(X * 1.0, mg.tensor(MASKS), 2)
    *_, alone = model.iterate(X[:1] * 1.0, mg.tensor(MASKS[:, :1]), 2)
    np.testing.assert_allclose(alone.masks.numpy(), together.masks.numpy()[:, :1], atol=1e-9)


def test_a_foreground_group_claims_what_it_expects_to_be_on():
    model = shaken("bernoulli", "layer", foreground=True)
    model.mask_gain.edit()[...] = 0
    *_, last = model.iterate(X * 1.0, mg.tensor(MASKS), 2)
    odds = last.means.numpy() / (1 - last.means.numpy())
    np.testing.assert_allclose(last.masks.numpy(), odds / odds.sum(axis=0))
    assert model.with_class_head(2).foreground


def test_binary_hints_follow_from_the_likelihood():
    means, flip = mg.tensor(MEANS, requires_grad=True), 0.2
    shows_one = means * (1 - flip) + (1 - means) * flip
    likelihoods = np.where(X, shows_one, 1 - shows_one)
    np.log((MASKS * likelihoods).sum(axis=0)).sum().backward()
    delta_z, shares = BernoulliMixture(flip).hints(X * 1.0, MEANS, MASKS)
    np.testing.assert_allclose(delta_z, means.grad.numpy())
    np.testing.assert_allclose(shares, (likelihoods / likelihoods.sum(axis=0)).numpy())


def test_continuous_hints_follow_from_the_likelihood():
    """δz points along the gradient of the expected log-likelihood, not against it."""
    means, variance = mg.tensor(MEANS, requires_grad=True), 0.1 + 0.2**2
    log_likelihoods = -((X - means) ** 2) / (2 * variance)
    (MASKS * log_likelihoods).sum().backward()
    delta_z, shares = GaussianMixture(0.2, dtype=np.float64).hints(X * 1.0, MEANS, MASKS)
    np.testing.assert_allclose(delta_z, variance * means.grad.numpy())
    np.testing.assert_allclose(shares.numpy(), mg.softmax(log_likelihoods, axis=0).numpy())


def test_costs_are_negative_log_likelihoods_of_the_mixture():
    q = (MASKS * np.where(X, MEANS, 1 - MEANS)).sum(axis=0)
    assert BernoulliMixture(0.2).cost(X * 1.0, MEANS, MASKS) == pytest.approx(
        -np.log(q).mean(), 1e-3
    )
    q = (MASKS * np.exp(-((X - MEANS) ** 2) / 0.2) / np.sqrt(0.1)).sum(axis=0)
    cost = GaussianMixture(0.2).cost(X * 1.0, MEANS, MASKS).item()
    assert cost == pytest.approx(-np.log(q).mean(), abs=1e-3)


def test_binary_noise_is_the_chance_of_a_flip():
    """The band is 6 standard errors: it fails by chance 2 times in 10⁹, and 0.1 is far outside."""
    flipped = BernoulliMixture(0.2).corruption(np.zeros(40000), mg.random.Generator(0))
    assert flipped.mean() == pytest.approx(0.2, abs=0.012)


@each_kind
def test_the_gradient_flows_through_every_iteration(output, norm):
    model = shaken(output, norm, n_classes=3)
    state, rng = model.rng.state, np.random.default_rng(2)

    def loss():
        model.rng.state = state
        return model.loss(X) + model.class_loss(X[:3], LABELS[:3])

    loss().backward()
    parameters = list(model.parameters())
    steps = [1e-7 * rng.normal(size=p.shape) for p in parameters]
    slope = sum(np.sum(p.grad.numpy() * step) for p, step in zip(parameters, steps, strict=True))
    ends = []
    for factor in (1, -2):
        for parameter, step in zip(parameters, steps, strict=True):
            parameter.edit()[...] += factor * step
        ends.append(loss().item())
    assert (ends[0] - ends[1]) / 2 == pytest.approx(slope, rel=1e-5)


def test_it_learns_to_denoise_and_name_two_bars():
    """One of 4 horizontal and one of 4 vertical bars, on a 4×4 image. A tenth are labelled."""
    labels = np.random.default_rng(0).integers(4, size=(1000, 2)) + np.array([0, 4])
    row, column = np.indices((4, 4)).reshape(2, -1)
    images = (row == labels[:, :1]) | (column + 4 == labels[:, 1:])
    model = Tagger([16, 32, 16], n_groups=2, n_iterations=1, noise=0.1, n_classes=8, seed=0)
    few = np.where(np.arange(1000)[:, None] < 100, labels, -1)
    model.fit(images, few, epochs=4, batch_size=25, lr=0.02, class_weight=0.5)
    assert model.loss(images).item() < 0.25  # judging each pixel alone costs 0.32
    assert top_k_error(model.predict_proba(images[100:]), labels[100:]).mean() < 0.1  # chance: 0.75
    last = model.history[-1]
    assert last["loss"] == pytest.approx(last["denoising"] + last["supervised"])


@pytest.mark.slow
def test_the_defaults_separate_crossed_bars():
    row, column = np.indices((6, 6))
    across, down = np.random.default_rng(0).integers(6, size=(2, 500, 1, 1))
    images = (row == across) | (column == down)
    groups = np.where((row == across) ^ (column == down), row == across, -1)
    found = Tagger([36, 32, 16], seed=0).fit(images).transform(images)
    assert adjusted_mutual_information(groups, found).mean() > 0.7


@pytest.mark.parametrize(
    ("output", "scale", "offset"), [("gaussian", 255, -100), ("bernoulli", -1, 1)]
)
def test_a_stack_of_images_in_other_units_is_grouped_alike(output, scale, offset):
    sparse = (X & np.roll(X, 1)) * 1.0
    images = sparse.reshape(9, 2, 3) * scale + offset
    plain, other = (tiny(output, dtype=np.float64).fit(x, epochs=2) for x in (sparse, images))
    (masks, means), (image_masks, image_means) = plain.group(sparse), other.group(images)
    assert image_masks.shape == (9, 3, 4, 2, 3)
    np.testing.assert_allclose(image_masks.reshape(masks.shape), masks, atol=1e-6)
    np.testing.assert_allclose(image_means.reshape(means.shape), means * scale + offset, atol=1e-6)
    assert np.array_equal(other.transform(images), plain.transform(sparse).reshape(9, 2, 3))
    expected = plain.loss(sparse).item() + np.log(abs(scale))
    assert other.loss(mg.tensor(images)).item() == pytest.approx(expected)


def test_class_probabilities_sum_the_groups_and_leave_out_no_object():
    model = shaken("bernoulli", "layer", n_classes=3)
    state = model.rng.state
    shares = mg.softmax(model._infer_rows(X * 1.0)[-1].logits).numpy()[:, :, :3].sum(axis=0)
    model.rng.state = state
    np.testing.assert_allclose(model.predict_proba(X), shares / shares.sum(axis=1, keepdims=True))


def test_a_state_dict_holds_all_that_the_output_depends_on():
    model, copy = tiny().fit(X, epochs=2), tiny(seed=1)
    copy.load_state_dict(model.state_dict())
    copy.rng.state = model.rng.state
    assert np.array_equal(copy.group(X), model.group(X))


def test_a_class_head_keeps_what_was_learned():
    model = tiny("gaussian").fit(X, epochs=1)
    before = model.state_dict()
    taller = model.with_class_head(3, [7], noise=0.1, n_iterations=2)
    for name, values in before.items():
        if name != "network.encoder.1.gain":  # the old top layer is no longer a softmax
            assert np.array_equal(taller.state_dict()[name], values), name
    assert taller.fit(X, LABELS, epochs=1).predict(X).shape == (9,)
    assert np.array_equal(model.read.weight.numpy(), before["read.weight"])


@each_kind
def test_saving_pickling_and_resuming(output, norm, tmp_path):
    options = {"epochs": 3, "batch_size": 4, "checkpoint": tmp_path / "checkpoint.npz"}
    whole = tiny(output, norm, n_classes=3).fit(X, LABELS, epochs=3, batch_size=4)
    tiny(output, norm, n_classes=3).fit(X, LABELS, stop=lambda history: True, **options)
    resumed = tiny(output, norm, n_classes=3).fit(X, LABELS, resume=True, **options)
    mg.save(whole, tmp_path / "tagger.npz")
    copies = resumed, mg.load(tmp_path / "tagger.npz"), pickle.loads(pickle.dumps(whole))
    expected = whole.group(X)
    for copy in copies:
        assert np.array_equal(copy.group(X), expected)


@each_kind
def test_steps_stay_on_the_device(output, norm, transfers):
    counts = []
    for batch_size in (9, 3):
        model = tiny(output, norm, n_classes=3)
        transfers.reset()
        model.fit(X, LABELS, epochs=1, batch_size=batch_size)
        counts.append((transfers.to_host, transfers.to_device))
    if transfers.counted:
        assert counts[0] == counts[1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Tagger([6, 8]), "2 or more others"),
        (lambda: tiny(output="poisson"), "output must be"),
        (lambda: tiny(norm="group"), "norm must be"),
        (lambda: tiny("gaussian", foreground=True), "for binary data"),
        (lambda: tiny(noise=0.5), "between 0 and 0.5"),
        (lambda: tiny(mask_noise=0), "mask_noise must be above 0"),
        (lambda: tiny().group(X, n_groups=0), "n_groups must be"),
        (lambda: tiny().fit(X * 0.5), "0s and 1s"),
        (lambda: tiny().loss(X[:, 1:]), "wrong width"),
        (lambda: tiny().fit(X, LABELS), "no class head"),
        (lambda: tiny().predict(X), "no class head"),
        (lambda: tiny(n_classes=3).with_class_head(2), "already"),
        (lambda: tiny(n_classes=3).fit(X, [[0, -1]] + [[0, 1]] * 8), "all of them or none"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(("head_start", "spread"), [(0, 0), (2, 2 * 2**0.5)])
def test_a_head_start_gives_the_groups_uneven_shares(head_start, spread, monkeypatch):
    """The band is over 6 standard errors, a chance of 10⁻⁹, and excludes the other case."""
    model, seen = Tagger([400, 3, 2], head_start=head_start, n_groups=2, seed=0), []
    monkeypatch.setattr(Tagger, "iterate", lambda self, x, masks, n: seen.append(masks) or ())
    model._infer_rows(np.zeros((2000, 400), np.float32))
    first, second = np.log(seen[0].numpy())
    assert (first - second).mean(axis=1).std() == pytest.approx(spread, abs=0.35)


def test_mask_noise_scales_the_first_logits_and_outlasts_a_class_head(monkeypatch):
    seen = []
    monkeypatch.setattr(Tagger, "iterate", lambda self, x, masks, n: seen.append(masks) or ())
    for noise in (1, 3):
        tiny(mask_noise=noise, dtype=np.float64).with_class_head(2)._infer_rows(X * 1.0)
    plain, sharp = (np.diff(np.log(masks.numpy()), axis=0) for masks in seen)
    np.testing.assert_allclose(sharp, 3 * plain)
    assert plain.any()


def test_weights_stored_without_a_head_start_get_none():
    stored, model = tiny("gaussian").state_dict(), tiny("gaussian")
    del stored["head_start"]
    model.load_state_dict(stored)
    assert model.head_start.item() == 0 and tiny("gaussian").head_start.item() == 2


def test_a_state_dict_carries_the_head_start_and_the_mask_noise():
    stored, model = tiny(head_start=1.5, mask_noise=3).state_dict(), tiny()
    model.load_state_dict(stored)
    assert (model.head_start.item(), model.mask_noise.item()) == (1.5, 3)
    del stored["mask_noise"]
    (model := tiny(mask_noise=2)).load_state_dict(stored)
    assert model.mask_noise.item() == 2


def test_the_variance_stays_above_a_floor_that_falls_once():
    rows = np.tile(np.float32([0.1, 0.9]), (40, 3))  # so easy that v would drop at once
    model, seen = tiny("gaussian"), []
    options = {"epochs": 40, "lr": 0.1, "schedule": None, "jit": False}
    options["before_step"] = lambda: seen.append(np.exp(model.mixture.log_variance.item()))
    model.fit(rows, **options).fit(rows, **options)
    floor = 2 / 3 * rows.var() * (1 - np.arange(40) / 40)
    np.testing.assert_allclose(seen[15:30], floor[15:30], rtol=1e-4)  # later it falls too fast
    assert min(np.array(seen[:40]) / floor) > 0.999 and max(seen[40:]) < floor[20]


@pytest.mark.parametrize("output", ["bernoulli", "gaussian"])
def test_the_first_gradient_is_of_ordinary_size(output):
    model = tiny(output)
    model.loss(X).backward()
    assert 0 < max(abs(p.grad.numpy()).max() for p in model.parameters()) < 10

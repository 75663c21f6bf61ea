"""What every model promises, whatever its family. Each has a row in `TABLE`."""

import copy
import gc
import inspect
import json
import pickle
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pytest

import minigrad as mg
from minigrad import models, nn, optim
from minigrad.arrays import devices
from minigrad.saving.saveable import snapshot
from tests.saved import make

# Eleven rows in batches of five leave a last batch of one. Zeros and ones suit every dtype.
ROWS, WIDTH, CLASSES, BATCH = 11, 7, 3, 5
_rng = np.random.default_rng(0)
X = _rng.integers(0, 2, (ROWS, WIDTH)).astype(np.float32)
TARGETS = _rng.integers(0, 2, (ROWS, 2)).astype(np.float32)
LABELS = np.arange(ROWS) % CLASSES
ROLLS = _rng.integers(0, 2, (ROWS, 4, WIDTH)).astype(np.float32)
TEXTS = _rng.integers(0, 2, (ROWS, 4))
GAPS = np.tile([False, True, False, False], (ROWS, 1))


@dataclass
class Row:
    """`cls(*sizes, **options).fit(*data)`, and the calls that report on rows.

    Each of `reports` is (method, arrays, keywords). The first array is the model's input.
    """

    cls: type
    sizes: tuple
    data: tuple
    reports: list
    options: dict = field(default_factory=dict)
    sampling: dict | None = None  # the keywords of `sample(n)`
    training: dict = field(default_factory=dict)

    def new(self, **options):
        return self.cls(*copy.deepcopy(self.sizes), **{"seed": 0} | self.options | options)

    def fit(self, model, data=None, **options):
        settings = {"epochs": 1, "batch_size": BATCH} | self.training | options
        return model.fit(*(self.data if data is None else data), **settings)

    def trained(self, **options):
        return self.fit(self.new(**options))

    def loss(self, model, form=lambda array: array):
        batch = self.data[:1] if self.cls is models.Tagger else self.data  # see its `class_loss`
        return model.loss(*(array if array is LABELS else form(array) for array in batch))

    def outputs(self, model, form=lambda array: array):
        found = {
            name: getattr(model, name)(*map(form, arrays), **keywords)
            for name, arrays, keywords in self.reports
        }
        if self.sampling is not None:
            found["sample"] = model.sample(2, **self.sampling)
        return found


def on(data, *names, **keywords):
    return [(name, data, keywords) for name in names]


def energy(cls, sizes, *more, **training):
    reports = on((X,), "log_likelihood", "transform", *more)
    return Row(cls, sizes, (X,), reports, sampling={"steps": 2}, training=training)


def denoising(cls, hidden, **options):
    reports = on((X,), "transform", "reconstruct")
    return Row(cls, (WIDTH, hidden), (X,), reports, options, {"steps": 2})


def classifier(cls, sizes, **options):
    return Row(cls, (sizes,), (X, LABELS), on((X,), "predict", "predict_proba"), options)


def sequence(cls, sizes, data, *more, **options):
    reports = on((data, GAPS), "gap_log_likelihood", n_samples=2, sweeps=1) + on((data,), *more)
    return Row(cls, sizes, (data,), reports, options, {"length": 2, "sweeps": 1})


TABLE = {
    "RBM": energy(models.RBM, (WIDTH, 3), "pseudo_log_likelihood"),
    "DBM": energy(models.DBM, ([WIDTH, 3, 2],), "lower_bound", method="tempering"),
    "DBN": energy(models.DBN, ([WIDTH, 3, 2],), "lower_bound"),
    "BoltzmannMachine": energy(models.BoltzmannMachine, (WIDTH, 2), method="cd"),
    "DAE": denoising(models.DAE, 3, output="gaussian"),
    "GSN": denoising(models.GSN, [3, 2], walkback=2),
    "SFNN": Row(
        models.SFNN,
        ([WIDTH, 3, 2],),
        (X, TARGETS),
        on((X, TARGETS), "log_likelihood", n_samples=2)
        + on((X,), "predict", "transform", "sample", "entropy"),
        {"n_samples": 2},
    ),
    "TransformedMLP": classifier(models.TransformedMLP, [WIDTH, 3, CLASSES], input_noise=0.1),
    "Ladder": classifier(models.Ladder, [WIDTH, 4, CLASSES]),
    "Tagger": classifier(
        models.Tagger, [WIDTH, 4, 3], n_classes=CLASSES, n_groups=2, n_iterations=1
    ),
    "OneGram": sequence(models.OneGram, (WIDTH,), TEXTS, "log_likelihood"),
    "OneWayRNN": sequence(models.OneWayRNN, (WIDTH, 3), TEXTS, "log_likelihood", dropout=0.2),
    "BidirectionalRNN": sequence(
        models.BidirectionalRNN, (WIDTH, 3), ROLLS, output="bernoulli", cell="lstm"
    ),
    "BidirectionalNADE": sequence(
        models.BidirectionalNADE, (WIDTH, 3), ROLLS, output="bernoulli", cell="tanh"
    ),
}


def each(names):
    return pytest.mark.parametrize("row", [pytest.param(TABLE[name], id=name) for name in names])


every_model = each(TABLE)
every_iterative_model = each(name for name in TABLE if name != "OneGram")  # which only counts
every_classifier = each(name for name, row in TABLE.items() if row.data[-1] is LABELS)


def state(value):
    """All that a file would hold, copied into NumPy arrays, lists and dicts."""
    value = snapshot(value)
    if isinstance(value, dict):
        return {key: state(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [state(item) for item in value]
    value = mg.raw(value)
    return devices.asarray(value, "cpu").copy() if devices.is_array(value) else value


def assert_same(actual, expected):
    np.testing.assert_equal(state(actual), state(expected))


# ----------------------------------------------------------------------------------------- names


def test_every_model_has_a_row():
    public = [value for value in vars(models).values() if isinstance(value, type)]
    exported = {cls for cls in public if issubclass(cls, models.Model)} - {models.Model}
    assert exported == {row.cls for row in TABLE.values()}


@every_model
def test_constructors_share_their_keywords(row):
    parameters = inspect.signature(row.cls.__init__).parameters
    assert list(parameters)[1] in ("n_visible", "sizes")
    for name, default in {"seed": None, "device": None, "dtype": np.float32}.items():
        assert parameters[name].kind is inspect.Parameter.KEYWORD_ONLY
        assert parameters[name].default is default


@every_model
def test_methods_share_their_first_argument(row):
    expected = {"fit": "data", "loss": "batch"} | {name: "data" for name, _, _ in row.reports}
    if row.cls is models.SFNN:
        expected = dict.fromkeys(expected, "inputs")
    elif row.data[0] is TEXTS or row.data[0] is ROLLS:
        expected = dict.fromkeys(expected, "sequences")
    found = {name: [*inspect.signature(getattr(row.cls, name)).parameters][1] for name in expected}
    assert found == expected


@every_iterative_model
def test_fit_takes_the_shared_options(row):
    model, seen = row.new(), []
    returned = row.fit(
        model,
        epochs=3,
        lr=0.01,
        schedule=lambda done: seen.append(done) or 1.0,
        evaluate=lambda: {"answer": 42},
        stop=lambda history: len(history) == 2,
    )
    assert returned is model and max(seen) == pytest.approx(5 / 9)
    assert [(epoch["epoch"], epoch["answer"]) for epoch in model.history[:2]] == [(1, 42), (2, 42)]


@every_iterative_model
def test_the_hooks_run_around_each_update_of_the_given_optimizer(row, tmp_path):
    events, kept = [], nn.Linear(1, 1)

    class Noted(optim.SGD):
        def step(self):
            events.append("gradients" if next(self.parameters()).grad is not None else "none")
            super().step()

    hooks = {name: partial(events.append, name) for name in ("before_step", "after_step")}
    row.fit(row.new(), optimizer=Noted, keep={"kept": kept}, checkpoint=tmp_path / "a", **hooks)
    assert events and events == ["before_step", "gradients", "after_step"] * (len(events) // 3)
    assert all("kept" in mg.load(path) for path in tmp_path.iterdir())


@each(name for name in TABLE if name not in ("OneGram", "DBN"))  # each of its RBMs needs its own
def test_an_optimizer_may_be_given_made_or_unmade(row):
    model = row.new()
    row.fit(model, optimizer=optim.RMSprop(model.parameters()))
    assert_same(model, row.fit(row.new(), optimizer=optim.RMSprop))


@every_iterative_model
def test_no_schedule_means_a_constant_rate(row):
    assert_same(row.fit(row.new(), schedule=None), row.fit(row.new(), schedule=lambda done: 1.0))


@every_model
def test_loss_is_a_differentiable_scalar(row):
    model = row.new()
    loss = row.loss(model)
    assert (loss.shape, loss.dtype) == ((), np.float32)
    loss.backward()
    assert any(p.grad is not None and p.grad.numpy().any() for p in model.parameters())


# ------------------------------------------------------------------------- what fit leaves alone

FLIPPED = {id(array): array.max() - array for array in (X, TARGETS, ROLLS, TEXTS)}


def other_data(row):
    return [FLIPPED.get(id(array), array) for array in row.data]


@every_model
def test_being_trained_is_recorded_in_files_and_state_dicts(row, tmp_path):
    for model, trained in [(row.new(), False), (row.trained(), True)]:
        twin = row.new()
        twin.load_state_dict(model.state_dict())
        loaded = through_a_file(model, tmp_path / "model.npz")
        assert [model.trained, twin.trained, loaded.trained] == [trained] * 3


@every_iterative_model
@pytest.mark.parametrize("trained_by", ["fit", "a state dict", "an own loop"])
def test_a_trained_model_is_not_started_over(row, trained_by):
    model = row.trained() if trained_by == "fit" else row.new()
    if trained_by == "a state dict":
        model.load_state_dict({k: v.numpy() for k, v in model.named_parameters()}, strict=False)
    if trained_by == "an own loop":
        optim.train_step(partial(row.loss, model), optim.SGD(model.parameters(), 0.1))
    before = state(list(model.parameters()))
    assert_same(list(row.fit(model, other_data(row), epochs=0).parameters()), before)


@every_model
def test_a_frozen_parameter_is_left_alone(row):
    for name, _ in row.new().named_parameters():
        model = row.new()
        frozen = dict(model.named_parameters())[name]
        frozen.requires_grad, before = False, frozen.numpy()
        row.fit(model)
        np.testing.assert_array_equal(frozen.numpy(), before, name)


@every_model
def test_a_state_dict_holds_all_that_a_model_needs(row):
    model, twin = row.trained(), row.new(seed=1)
    twin.load_state_dict(model.state_dict())
    twin.rng.state = model.rng.state
    for module in model.modules():
        if hasattr(module, "sampler"):  # its chains are extra starts in the search for modes
            module.sampler.chains = None
    assert_same(row.outputs(twin), row.outputs(model))


@every_model
def test_using_a_model_does_not_change_its_training(row):
    used, unused = row.new(), row.new()
    for _ in range(2):
        row.outputs(used)
        assert_same(row.fit(used).state_dict(), row.fit(unused).state_dict())


# ------------------------------------------------------------------------------------ good input


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


FORMS = {
    "float64": lambda array: array.astype(np.float64),
    "big-endian": lambda array: array.astype(">f4"),
    "bool": lambda array: array.astype(bool) if array.max() == 1 else array,
    "uint8": lambda array: array.astype(np.uint8),
    "list": lambda array: array.tolist(),
    "strided": lambda array: np.repeat(array[::-1], 2, axis=-1)[::-1][..., ::2],
    "read-only": read_only,
    "tensor": mg.tensor,
}


@every_model
def test_every_form_of_the_same_numbers_gives_the_same_results(row):
    def results(form):
        def convert(array):
            return array if array is GAPS else form(array)

        model = row.fit(row.new(), [convert(array) for array in row.data])
        outputs = row.outputs(model, convert)
        return outputs | {"loss": row.loss(model, convert).numpy()}

    expected = results(np.copy)
    for form_name, form in FORMS.items():
        for name, actual in results(form).items():
            message = f"{name} on {form_name} input"
            assert type(actual) is np.ndarray and np.isfinite(actual).all(), message
            np.testing.assert_array_equal(actual, expected[name], message, strict=True)


@every_model
def test_one_row(row):
    model = row.new()
    first = [array[:1] for array in row.data]
    if row.cls is models.Ladder:
        with pytest.raises(ValueError, match="at least 2"):
            row.fit(model, first)
    else:
        row.fit(model, first)
    outputs = row.outputs(model, lambda array: array[:1])
    for name, _, _ in row.reports:
        assert len(outputs[name]) == 1 and np.isfinite(outputs[name]).all(), name


@every_model
def test_use_leaves_no_trace(row, capfd):
    """Not on the caller's arrays, the terminal, NumPy's settings or anyone's random numbers."""

    def surroundings():
        legacy = np.random.get_state()  # noqa: NPY002
        return legacy, np.geterr(), np.get_printoptions(), mg.random.current().state

    lent, before = [], state(surroundings())

    def lend(array):
        lent.append((array.copy(), array))
        return lent[-1][0]

    model = row.fit(row.new(), [lend(array) for array in row.data])
    row.loss(model, lend).backward()
    outputs = row.outputs(model, lend)
    for array, original in lent:
        np.testing.assert_array_equal(array, original)
    assert capfd.readouterr() == ("", "")
    assert_same(surroundings(), before)

    learned = state(model)
    for array in [*outputs.values(), *(array for array, _ in lent)]:
        array[...] = 7  # the model shares no memory with what it took or gave
    assert_same(model, learned)


@every_model
def test_the_seed_decides_everything(row):
    first = row.trained()
    mg.seed(1)
    assert_same(row.trained(), first)
    with pytest.raises(AssertionError):
        assert_same(row.trained(seed=1), first)


# ------------------------------------------------------------------------------------- bad input


def with_entry(array, value):
    array = array.astype(np.float64)
    array.flat[-1] = value
    return array


def spoiled(array):
    """Bad versions of a model's input, each with the words that its refusal must contain."""
    yield with_entry(array, np.nan), "(?i)nan"
    yield with_entry(array, np.inf), "inf"
    yield with_entry(array, 1e300), r"1e\+300"  # finite, but not in float32
    yield array[:0], "empty|no sequences"
    yield array.astype(str), "text"
    yield array.astype(complex), "complex"
    if array is TEXTS:
        yield with_entry(array, WIDTH), "alphabet"
    else:
        yield array[..., 1:], "width"
        yield array[0], "axes"


def assert_refused(model, words, call, *args, **keywords):
    before = state(model)
    with pytest.raises((ValueError, TypeError), match=words):
        call(*args, **keywords)
    assert_same(model, before)


@every_model
def test_bad_data_is_refused_by_name_and_changes_nothing(row):
    model = row.new()
    for bad, words in spoiled(row.data[0]):
        if not (words == "(?i)nan" and hasattr(model, "impute")):  # missing values
            assert_refused(model, words, row.fit, model, (bad, *row.data[1:]))
        for name, arrays, keywords in row.reports:
            assert_refused(model, words, getattr(model, name), bad, *arrays[1:], **keywords)


@each(name for name, row in TABLE.items() if not hasattr(row.cls, "fill"))  # which leave NaN out
def test_loss_refuses_an_array_with_nan(row):
    with pytest.raises(ValueError, match=r"(?i)nan"):
        row.loss(row.new(), lambda array: with_entry(array, np.nan))


@every_classifier
def test_bad_labels_are_refused(row):
    model = row.new()
    for bad in [*(with_entry(LABELS, v) for v in (CLASSES, -2, 0.5, np.inf)), LABELS[1:], "abc"]:
        assert_refused(model, "label", row.fit, model, (X, bad))


@every_model
def test_a_misspelt_option_is_refused(row):
    with pytest.raises(TypeError, match="epocs"):
        row.fit(row.new(), epocs=1)


BAD_OPTIONS = [
    *[("epochs", value) for value in (-1, 1.5)],
    *[("batch_size", value) for value in (0, 2.5)],
    *[("lr", value) for value in (-1, np.nan)],
    ("resume", True),
]


@every_iterative_model
def test_bad_options_are_refused_by_name_and_a_second_try_is_unaffected(row):
    model = row.new()
    for name, value in BAD_OPTIONS:
        with pytest.raises(ValueError, match=name):
            row.fit(model, **{name: value})
    assert_same(row.fit(model), row.trained())


def resized(sizes, size):
    """Constructor arguments with another first size."""
    return [[size, *sizes[0][1:]]] if isinstance(sizes[0], list) else [size, *sizes[1:]]


@every_model
def test_bad_sizes_are_refused(row):
    for size in (0, -1, 2.5):
        with pytest.raises(ValueError, match=r"n_visible|sizes|input"):
            row.cls(*resized(row.sizes, size), **row.options)


@every_model
def test_an_integer_dtype_is_refused(row):
    with pytest.raises((ValueError, TypeError), match=r"float|dtype"):
        row.new(dtype=np.int64)


@every_iterative_model
def test_divergence_names_the_step_and_keeps_the_checkpoint(row, tmp_path):
    path, model = tmp_path / "run.npz", row.new()

    def schedule(done):
        return 1.0 if done < 0.5 else np.inf

    with np.errstate(all="ignore"), pytest.raises(FloatingPointError, match=r"step \d of epoch 2"):
        row.fit(model, epochs=2, schedule=schedule, checkpoint=path)
    resumed = row.fit(row.new(), epochs=2, schedule=lambda done: 1.0, checkpoint=path, resume=True)
    assert_same(resumed, row.fit(row.new(), epochs=2, schedule=lambda done: 1.0))


# ---------------------------------------------------------------------------------------- saving


def through_a_file(model, path):
    mg.save(model, path)
    return mg.load(path)


@every_model
def test_copies_are_whole_and_train_on_identically(row, tmp_path):
    model = row.trained()
    copies = [
        through_a_file(model, tmp_path / "model.npz"),
        pickle.loads(pickle.dumps(model)),
        through_a_file(copy.deepcopy(model), tmp_path / "copy.npz"),
    ]
    expected = state([row.outputs(model), row.fit(model)])
    for other in copies:
        assert type(other) is row.cls
        assert_same([row.outputs(other), row.fit(other)], expected)


@every_iterative_model
def test_an_interrupted_run_resumes_bit_for_bit(row, tmp_path):
    def interrupted(done):
        if done > 0.6:
            raise KeyboardInterrupt
        return 1 - done

    def run(schedule, **options):
        return row.fit(row.new(), epochs=2, schedule=schedule, **options)

    path, steps = tmp_path / "run.npz", []
    with pytest.raises(KeyboardInterrupt):
        run(interrupted, checkpoint=path)
    resumed = run(lambda done: steps.append(done) or 1 - done, checkpoint=path, resume=True)
    assert steps[0] == 0.5
    assert_same(resumed, run(lambda done: 1 - done))


@every_iterative_model
def test_resuming_on_other_data_is_refused(row, tmp_path):
    path, twice = tmp_path / "run.npz", [np.concatenate([array] * 2) for array in row.data]
    row.fit(row.new(), checkpoint=path)
    with pytest.raises(ValueError, match=r"cannot resume.*rows"):
        row.fit(row.new(), twice, epochs=2, checkpoint=path, resume=True)
    with pytest.raises(ValueError, match=r"cannot resume.*data"):
        row.fit(row.new(), other_data(row), epochs=2, checkpoint=path, resume=True)
    with pytest.raises(FileExistsError):
        row.fit(row.new(), checkpoint=path)


@every_iterative_model
def test_a_run_that_diverged_resumes_at_a_lower_rate(row, tmp_path):
    options = {"epochs": 2, "checkpoint": tmp_path / "run.npz", "resume": True}
    with np.errstate(all="ignore"), pytest.raises(FloatingPointError):
        row.fit(row.new(), lr=1e30, schedule=lambda t: 0 if t < 0.5 else 1e30, **options)
    model = row.fit(row.new(), lr=1e-32, schedule=lambda t: 0 if t < 0.5 else 1e30, **options)
    assert all(np.abs(p.numpy()).max() < 100 for p in model.parameters())


def claims(kwargs):
    """Constructor arguments from a header, with each whole number in turn made huge."""
    for name, value in kwargs.items():
        if name in ("n_visible", "n_hidden", "n_classes"):
            yield {name: [10**9] if isinstance(value, list) else 10**9}
        elif name == "sizes":
            yield {name: [10**9, *value[1:]]}
            yield {name: [*value[:-1], 10**9]}


@pytest.mark.parametrize("name", make.MODELS)
def test_a_header_that_claims_a_huge_size_is_refused_before_allocation(name, tmp_path):
    """Only format 1 holds arguments for a constructor."""
    path = tmp_path / "model.npz"
    with np.load(make.FOLDER / f"{name}.npz") as archive:
        arrays = dict(archive)
    header = json.loads(arrays.pop("minigrad").tobytes())
    honest = header["value"]["kwargs"]
    lies = list(claims(honest))
    assert lies
    for lie in lies:
        header["value"]["kwargs"] = honest | lie
        np.savez(path, minigrad=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)
        tracemalloc.start()
        try:
            with pytest.raises(ValueError, match="cannot load"):
                mg.load(path)
            assert tracemalloc.get_traced_memory()[1] < 10**7
        finally:
            tracemalloc.stop()


# ----------------------------------------------------------------------- dtypes, devices, threads


def float_types(value):
    if isinstance(value, dict | list):
        return set().union(*map(float_types, value.values() if isinstance(value, dict) else value))
    return (
        {value.dtype.name} if isinstance(value, np.ndarray) and value.dtype.kind == "f" else set()
    )


@every_model
def test_float64_throughout(row, tmp_path):
    moved = through_a_file(row.trained().to(np.float64), tmp_path / "model.npz")
    for model in (row.new(dtype=np.float64), moved):
        row.fit(model)
        assert row.loss(model).dtype == model.dtype == np.float64
        assert float_types(state([model, row.outputs(model)])) == {"float64"}


@every_model
def test_a_trained_model_moves_between_devices(row, gpu):
    model = row.trained(device="cpu")  # not the default device, which is now the GPU
    for device in (gpu, "cpu"):
        assert model.to(device) is model and model.device == device
        for name, output in row.outputs(model).items():
            assert type(output) is np.ndarray and np.isfinite(output).all(), name
        assert {p.device for p in row.fit(model).parameters()} == {device}


def test_threads_get_what_they_would_alone():
    def work(row):
        model = row.trained()
        return state([row.outputs(model), row.fit(model)])

    alone, interval = list(map(work, TABLE.values())), sys.getswitchinterval()
    sys.setswitchinterval(1e-4)  # so that they take turns within a step
    try:
        with ThreadPoolExecutor(len(TABLE)) as pool:
            together = list(pool.map(work, TABLE.values()))
    finally:
        sys.setswitchinterval(interval)
    np.testing.assert_equal(together, alone)


@every_iterative_model
def test_memory_does_not_grow_with_the_steps(row):
    """A leak, or a reference cycle, would leave an array or another object behind in each step."""
    model, steps = row.new(), ROWS
    twice = [np.concatenate([array] * 2) for array in row.data]
    array_memory = [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]

    def alive_after_an_epoch():
        row.fit(model, twice, batch_size=2)
        in_cycles = gc.collect()
        arrays = len(tracemalloc.take_snapshot().filter_traces(array_memory).traces)
        return arrays + len(gc.get_objects()), in_cycles

    gc.freeze()  # so that the collector looks only at new objects
    gc.disable()
    tracemalloc.start()
    try:
        (before, _), (after, in_cycles) = alive_after_an_epoch(), alive_after_an_epoch()
    finally:
        tracemalloc.stop()
        gc.enable()
        gc.unfreeze()
    assert after - before + in_cycles < steps

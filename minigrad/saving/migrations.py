"""Every difference between what earlier releases stored and today's classes, in one place.

The names of classes and of their attributes are part of the file format. So a change to either
needs an entry here, and a test on a file in `tests/saved/`. Each table is keyed by a class's name
in a file (see `names.class_name`), and its entries apply to subclasses too. Classes are looked up
by those names, because the packages that define them import this one.

Release 0.1.0 wrote format 1, and 0.2.0 format 2.
"""

import dataclasses
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias, TypeVar
from weakref import WeakSet

import numpy as np

from minigrad.arrays import devices
from minigrad.core import Tensor, raw
from minigrad.saving import names

State: TypeAlias = dict[str, Any]  # an object's attributes, by name
Stored: TypeAlias = Any  # an object of a class that this package cannot import
Entry = TypeVar("Entry")


def _entries(table: Mapping[str, Entry], value: object) -> Iterator[Entry]:
    """The entries for the class of `value`, and then for its base classes."""
    return (table[name] for name in map(names.class_name, type(value).__mro__) if name in table)


def _new(name: str, *args: object) -> Stored:
    """Construct the class of that `name`, such as "models.Clusters", from `args`."""
    return names.find_class(f"minigrad.{name}")(*args)


# ---------------------------------------------------------------------------------------- format 1
# The reader calls an object's constructor, and then sets the attributes that these functions
# return. An inner object is still a dict in `state`.


def _generator(generator: Stored, state: State) -> State:
    generator.__setstate__(state)
    return {}


def _warn_of_private_layers(module: Stored, state: State) -> State:
    for name, value in vars(module).items():
        own = value.parameters() if hasattr(value, "named_parameters") else [value]
        if name.startswith("_") and any(type(p).__name__ == "Parameter" for p in own):
            lost = f"{type(module).__name__}.{name} is untrained: format 1 did not store it"
            warnings.warn(lost, RuntimeWarning, stacklevel=2)
    return state


def _trained_if_it_has_a_history(model: Stored, state: State) -> State:
    return state | {"initialized": Tensor(np.array(bool(state["history"])))}


def _offsets_by_layer(machine: Stored, state: State) -> State:
    return state | {"offsets": {str(layer): row for layer, row in enumerate(state["offsets"])}}


def _without_rounds(sampler: Stored, state: State) -> State:
    return {name: value for name, value in state.items() if name != "rounds"}


def _without_head_start(tagger: Stored, state: State) -> State:
    return state | {"head_start": Tensor(np.zeros_like(raw(tagger.head_start)))}


def _straight_through_by_default(sfnn: Stored, state: State) -> State:
    """A checkpoint of format 1 does not name its estimator. The default was straight-through."""
    if not sfnn._estimator_was_given:
        sfnn.estimator = _new("stochastic.StraightThrough")
    return state


FORMAT_1: dict[str, Callable[[Stored, State], State]] = {
    "minigrad.random.Generator": _generator,
    "minigrad.nn.Module": _warn_of_private_layers,
    "minigrad.models.Model": _trained_if_it_has_a_history,
    "minigrad.models.EnergyModel": _offsets_by_layer,
    "minigrad.models.ParallelTempering": _without_rounds,
    "minigrad.models.Tagger": _without_head_start,
    "minigrad.models.SFNN": _straight_through_by_default,
}


def from_format_1(constructed: object, state: State) -> State:
    """Today's attributes for an object, from those in a file of format 1."""
    for migrate in _entries(FORMAT_1, constructed):
        state = migrate(constructed, state)
    return state


# ---------------------------------------------------------------------------------------- format 2
# No constructor runs. These functions amend an object once its stored attributes are set, and leave
# a current one as it is. They call no method of it, which a file's attribute could have replaced.


def _stored_tensor(value: Stored, name: str) -> Tensor:
    if not isinstance(tensor := vars(value).get(name), Tensor):
        raise ValueError(f"its {type(value).__name__}'s {name} is not a tensor")
    return tensor


def _parameters(module: object) -> Iterator[Tensor]:
    for value in vars(module).values():
        if type(value).__name__ == "Parameter":
            yield value
        elif hasattr(type(value), "named_parameters"):
            yield from _parameters(value)


def _add_clusters(model: Stored) -> None:
    """Give a model empty `clusters`, ordered among its attributes as its constructor would."""
    own: State = model.__dict__
    if "clusters" not in own:
        if (like := next(_parameters(model), None)) is None:
            raise ValueError(f"its {type(model).__name__} has no parameters")
        later = list(own)[list(own).index("log_std" if "log_std" in own else "scaler") + 1 :]
        own["clusters"] = _new("models.Clusters", own["n_visible"], like.device, like.dtype)
        for name in later:
            own[name] = own.pop(name)


def _add_deviation(sfnn: Stored) -> None:
    """Give a Gaussian SFNN a `deviation` with weights of 0, which leaves its σ as it was."""
    own: State = sfnn.__dict__
    if "log_std" in own and "deviation" not in own:
        like = _stored_tensor(sfnn, "log_std")
        sizes = own["sizes"][-2], len(like)
        own["deviation"] = _new("models.Deviation", *sizes, like.device, like.dtype)


def _add_season(nade: Stored) -> None:
    """Give a Gaussian NADE a `season` with no waves, and a `long_hole` of 0."""
    own: State = nade.__dict__
    if own.get("output") == "gaussian" and "season" not in own:
        if len(like := _stored_tensor(nade, "bias")) < own["n_visible"]:
            raise ValueError("its BidirectionalNADE's bias does not fit its n_visible")
        own["season"] = _new("models.Season", own["n_visible"], like.device, like.dtype)
        own["long_hole"] = Tensor(devices.asarray(0, like.device, int))


def _settings_as_buffers(tagger: Stored) -> None:
    """Turn a Tagger's `head_start` and `mask_noise` into tensors, if stored as plain numbers."""
    own: State = tagger.__dict__
    for name in type(tagger)._setting_buffers:
        if isinstance(own[name], int | float | np.number):
            like = _stored_tensor(tagger, "data_mean")
            own[name] = Tensor(devices.asarray(own[name], like.device, like.dtype))


FORMAT_2: dict[str, Callable[[Stored], object]] = {
    "minigrad.models.Model": lambda model: model.__dict__.pop("starts_at_zero", None),
    "minigrad.models.EnergyModel": _add_clusters,
    "minigrad.models.DenoisingModel": _add_clusters,
    "minigrad.models.SFNN": _add_deviation,
    "minigrad.models.BidirectionalNADE": _add_season,
    "minigrad.models.Tagger": _settings_as_buffers,
}


def from_format_2(loaded: object) -> None:
    """Give a loaded object the attributes that its class has gained since release 0.2.0."""
    for migrate in _entries(FORMAT_2, loaded):
        migrate(loaded)


# ------------------------------------------------------------------------------------- state dicts
# For a module, the values of the entries that an earlier state dict lacks.


def _zeros(*keys: str) -> Callable[[Stored], State]:
    """Zeros for those of the `keys` that the module has."""

    def defaults(module: Stored) -> State:
        own = vars(module)
        return {key: np.zeros(own[key].shape) for key in keys if own.get(key) is not None}

    return defaults


STATE_DICT: dict[str, Callable[[Stored], State]] = {
    "minigrad.models.Model": lambda model: {"initialized": True},  # so that `fit` goes on from it
    "minigrad.models.Standardizer": lambda scaler: {
        "mean": np.zeros(scaler.mean.shape),
        "scale": np.ones(scaler.scale.shape),
    },
    "minigrad.models.LearnedScale": _zeros("log_std"),
    "minigrad.models.Offsets": lambda offsets: dict(offsets.named_buffers()),
    "minigrad.models.Clusters": _zeros("shares", "means"),
    "minigrad.models.Deviation": _zeros("weight", "floor"),
    "minigrad.models.Season": _zeros("frequencies", "coefficients", "rest"),
    "minigrad.models.BidirectionalNADE": _zeros("long_hole"),
    "minigrad.models.Tagger": lambda tagger: {"head_start": 0.0, "mask_noise": tagger.mask_noise},
}


def state_dict_defaults(module: object) -> State:
    """The values that `load_state_dict` gives this module's own entries if the dict lacks them."""
    found = [defaults(module) for defaults in _entries(STATE_DICT, module)]
    return {key: value for entries in found for key, value in entries.items()}


# ----------------------------------------------------------------------- checkpoints and trial logs
# A run that began under an earlier release goes on as it began. `checkpoint` is the loaded file, or
# None if there is none.

# Format 1 does not say whether its learning rate was chosen, so a model's default yields to it.
optimizers_with_a_default_rate: WeakSet[object] = WeakSet()


def checkpoint_from_format_1(
    checkpoint: State, stored: State, setup: State, began_with: State, optimizer: object
) -> State:
    """Fill in what a checkpoint of format 1 lacks from the resuming run, so that the two agree.

    Format 1 recorded the classes, shapes, batch size and number of rows, and only those are
    compared. Of the optimiser's settings, only a learning rate that the user gave takes effect.
    `stored` has the file's settings by dotted path, and the other arguments are the new run's.
    """
    if "began_with" in checkpoint:  # a later format
        return checkpoint
    rates = {
        path: rate
        for path, rate in stored.items()
        if path.endswith(".lr") and (".param_groups." in path or ".defaults." in path)
    }
    changed = any(began_with.get(p, rate) != rate for p, rate in rates.items() if "defaults" in p)
    if changed and optimizer not in optimizers_with_a_default_rate:
        began_with = began_with | rates  # so the new run's rates count as a change
    return checkpoint | {"setup": setup | checkpoint["setup"], "began_with": began_with}


def sampler_to_resume(own: Stored, checkpoint: object) -> Stored:
    """A Boltzmann machine's `own` sampler, unless the run began with an earlier default."""
    match checkpoint:
        case _ if names.class_name(type(own)) != "minigrad.models.Hopping":
            pass
        case {"model": {"sampler": {"n_chains": n_chains, "n_temperatures": n_temperatures}}}:
            return _new("models.ParallelTempering", own.k, n_chains, n_temperatures)
        case {"model": {"sampler": {"n_chains": n_chains, "__class__": "minigrad.models.PCD"}}}:
            return _new("models.PCD", own.k, n_chains)
    return own


def freeze_new_deviation(sfnn: Stored, checkpoint: object) -> None:
    """If a Gaussian SFNN's run began with one σ, make the weights of `deviation` a constant 0."""
    weight = sfnn.deviation.weight
    others = [parameter.shape for parameter in sfnn.parameters() if parameter is not weight]
    match checkpoint:
        case {"setup": {"shapes": shapes}} if shapes == others:
            vars(sfnn.deviation)["weight"] = Tensor(np.zeros_like(raw(weight)))


def copy_layer_checkpoint(
    name: str | os.PathLike[str], layer: int, path: Path, load: Callable[[Path], State]
) -> None:
    """Copy a stacked RBM's checkpoint of format 1 to `path`, if no file is there yet.

    Format 1 put the layer's number in place of any suffix: "a.5" gave "a.1.npz", not "a.5.1.npz".
    """
    import shutil

    old = Path(name).with_suffix(f".{layer}.npz")
    if not path.exists() and old.exists() and "__class__" not in load(old)["model"]:
        shutil.copy(old, path)


def choice_in_a_trial_log(value: object) -> object:
    """A range or a choice of a search, as the JSON by which a log of format 1 describes it."""
    if dataclasses.is_dataclass(value) and names.class_name(type(value)).startswith("minigrad."):
        return dataclasses.asdict(value)  # type: ignore[arg-type]
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return getattr(value, "__name__", type(value).__name__)

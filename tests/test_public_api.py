"""The public names and signatures are a promise. `python -m tests.test_public_api` lists them."""

import inspect
from pathlib import Path

import minigrad as mg
from minigrad.nn import init

PACKAGES = [
    mg,
    mg.random,
    mg.distributions,
    mg.nn,
    init,
    mg.optim,
    mg.models,
    mg.stochastic,
    mg.data,
]


def parameters(function):
    """A signature without its annotations, and with plain defaults only."""
    plain = int | float | str | tuple | None
    shown = []
    for p in inspect.signature(function).parameters.values():
        default = p.default if p.default is p.empty or isinstance(p.default, plain) else ...
        if p.name != "self":
            shown.append(p.replace(annotation=p.empty, default=default))
    return str(inspect.Signature(shown)).replace("Ellipsis", "...")


def describe(name, value, listed):
    if not inspect.isclass(value):
        yield name + (parameters(value) if callable(value) else "")
        return
    ours = [cls for cls in value.__mro__ if cls.__module__.startswith("minigrad")]
    yield name + (parameters(value.__init__) if any("__init__" in vars(c) for c in ours) else "")
    for cls in ours:
        if cls in listed:  # what several classes inherit is listed under the first of them
            continue
        listed.add(cls)
        for key, member in sorted(vars(cls).items()):
            if not key.startswith("_") and inspect.getattr_static(value, key) is member:
                yield f"{name}.{key}" + (parameters(member) if inspect.isfunction(member) else "")


def public_api():
    listed = set()
    for package in PACKAGES:
        for name in sorted(package.__all__):
            value = getattr(package, name)
            if not inspect.ismodule(value) and name != "History":
                yield from describe(f"{package.__name__}.{name}", value, listed)


def test_the_public_api_is_the_recorded_one():
    recorded = (Path(__file__).parent / "public_api.txt").read_text(encoding="utf-8")
    assert list(public_api()) == recorded.splitlines()


if __name__ == "__main__":
    print(*public_api(), sep="\n")

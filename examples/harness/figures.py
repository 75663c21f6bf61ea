"""The pictures that several examples draw."""

import functools
import importlib.util
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Concatenate, ParamSpec

import numpy as np

from minigrad.arrays import Array

Parameters = ParamSpec("Parameters")


def needs_matplotlib(
    save: Callable[Concatenate[Path, Parameters], None],
) -> Callable[Concatenate[Path, Parameters], None]:
    """Without matplotlib, make `save(path, ...)` say so, and let the run go on to its result."""

    @functools.wraps(save)
    def save_if_possible(
        path: Path, /, *args: Parameters.args, **kwargs: Parameters.kwargs
    ) -> None:
        if importlib.util.find_spec("matplotlib"):
            save(path, *args, **kwargs)
        else:
            print(f"Not drawing {path.name}: pip install matplotlib")

    return save_if_possible


@contextmanager
def figure(
    path: Path, rows: int = 1, columns: int = 1, size: tuple[float, float] = (6, 4), title: str = ""
) -> Iterator[Any]:
    """Yields matplotlib axes, and writes the PNG afterwards. Text is never read as mathematics."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"text.parse_math": False, "axes.formatter.use_mathtext": False}):
        canvas = Figure(figsize=size, layout="constrained")
        if title:
            canvas.suptitle(title)
        yield canvas.subplots(rows, columns)
        canvas.savefig(path, dpi=100)


def log_scale(axes: Any, which: str = "y") -> None:
    """Make the "x", "y" or "xy" axes logarithmic, with tick labels in plain text."""
    from matplotlib.ticker import LogFormatter

    for name in which:
        getattr(axes, f"set_{name}scale")("log")
        getattr(axes, f"{name}axis").set_major_formatter("{x:g}")
        getattr(axes, f"{name}axis").set_minor_formatter(LogFormatter(minor_thresholds=(1, 0.4)))


def show_tiles(
    axes: Any,
    images: Array,
    title: str = "",
    columns: int = 10,
    shape: tuple[int, int] | None = None,
    signed: bool = False,
    coloured: bool = False,
) -> None:
    """Draw rows as a grid of images: grey levels in [0, 1], or `signed` weights, each rescaled.

    Without `shape`, a row is folded into a square, padded if it has to be. `coloured` rows have a
    last axis of red, green and blue.
    """
    images = np.asarray(images, float).reshape(len(images), -1, 3 if coloured else 1)
    if signed:
        images = images / np.maximum(np.abs(images).max(axis=1, keepdims=True), 1e-12)
    count, size, channels = images.shape
    side = math.ceil(math.sqrt(size))
    height, width = shape or (math.ceil(size / side), side)
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    cells = np.full((rows * columns, height * width, channels), np.nan)
    cells[:count, :size] = images
    cells = cells.reshape(rows, columns, height, width, channels)
    cells = np.pad(cells, [(0, 0), (0, 0), (0, 1), (0, 1), (0, 0)], constant_values=np.nan)
    grid = cells.swapaxes(1, 2).reshape(rows * (height + 1), -1, channels)[:-1, :-1]
    if coloured:
        grid = np.nan_to_num(grid, nan=1).clip(0, 1)
    colours = "RdBu_r" if signed else "gray"
    axes.imshow(grid, cmap=colours, vmin=-1 if signed else 0, vmax=1, interpolation="nearest")
    axes.set(title=title, xticks=[], yticks=[])


@needs_matplotlib
def save_tiles(
    path: Path, images: Array, title: str, columns: int = 10, signed: bool = False
) -> None:
    """`show_tiles` as a picture of its own."""
    width = max(6, columns / 2)
    height = min(width * math.ceil(len(images) / columns) / min(columns, len(images)) + 0.4, 8)
    with figure(path, size=(width, height)) as axes:
        show_tiles(axes, images, title, columns, signed=signed)


@needs_matplotlib
def save_curves(
    path: Path,
    curves: Mapping[str, Sequence[float]],
    ylabel: str,
    title: str = "Learning curve",
    baselines: Mapping[str, float] | None = None,
) -> None:
    """Values against the epoch, with a dashed line for each baseline."""
    with figure(path) as axes:
        for label, values in curves.items():
            axes.plot(range(1, len(values) + 1), values, marker=".", label=label)
        for label, level in (baselines or {}).items():
            axes.axhline(level, color="gray", linestyle="--", label=label)
        axes.set(xlabel="epoch", ylabel=ylabel, title=title)
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.legend()

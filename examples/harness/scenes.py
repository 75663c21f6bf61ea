"""The data, baselines and pictures of `tagger.py`."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

import minigrad as mg
from harness.datasets import load_images
from harness.figures import figure, show_tiles
from harness.flags import TABLE_FLAGS, Flags, refuse
from harness.folder import Folder
from minigrad import data, models
from minigrad.arrays import HostArray

COLOURS = np.array([[0.9, 0.2, 0.2], [0.2, 0.7, 0.3], [0.25, 0.45, 1.0], [0.95, 0.8, 0.1]])


class Scenes(NamedTuple):
    """Images, with their classes and their pixels' true groups where those are known."""

    images: HostArray
    labels: HostArray = np.empty(0)
    groups: HostArray = np.empty(0)


def load_scenes(args: Flags, out: Folder) -> tuple[Scenes, Scenes]:
    """The training and the test scenes. They do not depend on --seed."""
    if args.data not in ("shapes", "texture1", "texture2"):
        own = load_images(args, out)
        return Scenes(own.train[: args.rows]), Scenes(own.test[: args.rows])
    refuse(args, *TABLE_FLAGS, because=f"{args.data} is not a table of your own")

    def scenes(split: str, rows: int, seed: int) -> Scenes:
        if args.data == "shapes":
            refuse(args, "data_dir", because="Shapes is generated")
            images, groups = data.shapes(rows, seed)
            return Scenes(images, groups=groups)
        made = data.texture_mnist(*data.mnist(split, args.data_dir), int(args.data[-1]), seed)
        return Scenes(*[array[:rows] for array in made])

    n_train = args.rows or (12000 if args.data == "shapes" and not args.paper else 50000)
    n_test = min(10000 if args.paper else 1000, n_train)
    return scenes("train", n_train, seed=0), scenes("test", n_test, seed=2)


def fixed_partition_ami(train: Scenes, test: Scenes) -> float:
    """The baseline: one partition for all images, chosen by the training images' true groups."""
    row, column = np.indices((side := math.isqrt(train.groups.shape[1]), side)).reshape(2, -1)
    cuts = [(down, across) for down in (1, 2, 3, 4) for across in (1, 2, 3, 4) if down * across < 5]
    tried = [row * down // side * across + column * across // side for down, across in cuts]
    # Or each pixel's usual group, with a handicap for group 0, which in textures is the background.
    shares = np.stack([(train.groups[:5000] == group).mean(axis=0) for group in range(3)], axis=1)
    tried += [(shares * [handicap, 1, 1]).argmax(axis=1) for handicap in (0.1, 0.2, 0.4, 0.7, 1)]

    def score(partition: HostArray, groups: HostArray) -> float:
        found = np.broadcast_to(partition, groups.shape)
        return float(models.adjusted_mutual_information(groups, found).mean())

    return score(
        max(tried, key=lambda partition: score(partition, train.groups[:200])), test.groups
    )


def save_groupings(path: Path, images: HostArray, masks: HostArray, means: HostArray) -> None:
    """Figure 2.7, from what `Tagger.group` gives: six images, and the iterations on the first."""
    images, masks, means = images[:6], masks[:6], means[:6]
    _, steps, groups, width = masks.shape
    binary, last = np.isin(images, (0, 1)).all(), masks[:, -1]
    # Binary objects are 1s, so a group's size is the 1s that it holds, and the 0s stay dark.
    lit = images if binary else np.ones_like(images)
    by_size = np.argsort(-(last * lit[:, None]).sum(axis=2), axis=1)
    # Of real numbers, the largest group is the background. The others share out what is removed.
    kept = np.arange(groups) != by_size[:, [0 if binary else min(1, groups - 1)]]
    others = (last + 1e-12) * kept[..., None]
    without = (others * means[:, -1]).sum(axis=1) / np.maximum(others.sum(axis=1), 1e-12)
    tinted = (last.mT @ np.resize(COLOURS, (groups, 3))) * (0.15 + 0.85 * lit[..., None])
    panels = {
        "Input": images,
        "Groups": tinted,
        "Reconstruction": (last * means[:, -1]).sum(axis=1),
        "One group removed": without,
    }
    with figure(path, 1, 6, size=(14, 3.3)) as axes:
        axes[0].get_gridspec().set_width_ratios([1, 1, 1, 1, 2, 2])
        for panel, (title, tiles) in zip(axes, panels.items(), strict=False):
            show_tiles(panel, tiles, title, columns=2, coloured=tiles is tinted)
        for panel, values, name in [(axes[4], masks, "Masks m"), (axes[5], means, "Means z")]:
            tiles = values[0].swapaxes(0, 1).reshape(-1, width)
            show_tiles(panel, tiles, f"{name} of the first input", columns=steps)
            panel.set(xlabel=f"iteration 1 to {steps}", ylabel=f"{groups} groups")


def save_group_classes(path: Path, tagger: models.Tagger, images: HostArray) -> None:
    """Figure 2.7's classes: for six of a batch of images, each group's mask and its class."""
    rng, shape = mg.random.Generator(0), (tagger.n_groups, *images.shape)
    with mg.no_grad():
        noise, offset = rng.normal(shape), rng.normal((*shape[:2], 1))
        first_masks = mg.softmax(tagger.mask_noise * noise + tagger.head_start * offset, 0)
        noisy = tagger.scaler(tagger.as_input(images))
        *_, last = tagger.iterate(noisy, first_masks, tagger.n_iterations)
        masks, chances = (
            mg.Tensor(mg.raw(x)).numpy() for x in (last.masks, mg.softmax(last.logits))
        )
    names = [*map(str, range(chances.shape[-1] - 1)), "no digit"]
    shown = min(len(images), 6)
    with figure(path, 1 + len(masks), shown, size=(1.5 * shown, 1.7 * (1 + len(masks)))) as axes:
        for row, column in enumerate(np.reshape(axes, (-1, shown)).T):
            show_tiles(column[0], images[[row]], "Input")
            for panel, mask, chance in zip(column[1:], masks[:, row], chances[:, row], strict=True):
                show_tiles(panel, mask[None], f"{names[chance.argmax()]}: {chance.max():.0%}")

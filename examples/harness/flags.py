"""The command line. A flag that is given is either used or refused, and never dropped."""

import argparse
from pathlib import Path

Flags = argparse.Namespace

TABLE_FLAGS = ("last_column", "label_column", "ignore", "keep", "header", "decimal")
DATA_FLAGS = ("data", "data_dir", *TABLE_FLAGS)


def flags(description: str | None, paper: str) -> argparse.ArgumentParser:
    """A parser with the shared flags. `paper` says what --paper does, and how it still departs."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--paper", action="store_true", help=paper.replace("%", "%%"))
    add("--device", choices=["cpu", "gpu"], default="cpu")
    add("--seed", type=non_negative, default=0)
    add("--out", type=Path, metavar="DIR", help="output folder (default: runs/<example>)")
    add("--epochs", type=positive, help="default: depends on the data and on --paper")
    add("--data", metavar="NAME|PATH", help="a data set (digits, mnist, fashion) or your own file")
    add("--data-dir", type=Path, metavar="DIR", help="folder with the data set; else downloaded")
    add("--resume", action="store_true", help="continue from the checkpoint in --out")
    add = parser.add_argument_group("for a table of your own").add_argument
    add("--last-column", choices=["label", "data"], help="default: a label if it looks like one")
    add("--label-column", metavar="NAME", help="the column that holds the classes")
    add("--ignore", nargs="+", metavar="NAME", help="columns that the model is not given")
    add("--keep", nargs="+", metavar="NAME", help="numbers that are data, though like identifiers")
    add("--header", action=argparse.BooleanOptionalAction, help="whether the first row has names")
    add("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark: . or ,")
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def non_negative(text: str) -> int:
    if int(text) < 0:
        raise argparse.ArgumentTypeError(f"must be at least 0, got {text}")
    return int(text)


def fill_in(args: Flags, **defaults: object) -> None:
    """Set the flags that were not given. Unlike `args.lr or default`, this keeps a given 0."""
    for name, value in defaults.items():
        if getattr(args, name) is None:
            setattr(args, name, value)


def refuse(args: Flags, *names: str, because: str) -> None:
    """Stop if one of these flags is not None, since this run has no use for it."""
    for name in names:
        if getattr(args, name) is not None:
            raise ValueError(f"{spelling(name)} does not apply: {because}")


def spelling(name: str) -> str:
    return "--" + name.replace("_", "-")

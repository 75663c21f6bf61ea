"""Every example finishes with `--device gpu`. The sizes are tiny, so little is learned."""

import json
import runpy
import struct
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from minigrad import data, models, stochastic

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("gpu")]

EXAMPLES = Path(__file__).parents[2] / "examples"
TINY = {
    "autodiff_tour": "--data labelled.npy",
    "cd_variance": "--data images.npy --seeds 1 --rows 10",
    "curvature": "--data labelled.npy",
    "dbm": "--data images.npy --hidden 4 3 --pretrain-epochs 1 --ais-steps 10 --ais-chains 5",
    "dbn": "--data images.npy --hidden 4 3 --ais-steps 10 --ais-chains 5",
    "estimators": "--data images.npy",
    "fill_gaps": "--data text.txt --hidden 3 --gaps 2",
    "gsn": "--data images.npy --hidden 4 3 --walkback 1 --samples 100",
    "gsn_theorem": "",
    "impute": "--hidden 4",
    "ladder": "--data labelled.npy --labels 6",
    "mlp": "--data labelled.npy --model conv",
    "rbm_cd": "--data images.npy --hidden 4 --method tempering --check-ais --ais-steps 10",
    "rnn_tricks": "--lag 2",
    "search": "--data labelled.npy --trials 4",
    "sfnn": "--data images.npy --samples 2",
    "t1t2": "--data labelled.npy --hidden 4 --starts 1 --grid 0",
    "tagger": "--rows 10 --widths 8 4",
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs an example in this process, which has CuPy, and gives its metrics."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(name, flags):
        script = str(EXAMPLES / f"{name}.py")
        monkeypatch.setattr(
            sys, "argv", [script, "--device", "gpu", "--out", "out", *flags.split()]
        )
        runpy.run_path(script, run_name="__main__")
        return json.loads(Path("out/metrics.json").read_text())

    return run


@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("[a-z]*.py")))
def test_an_example_finishes(name, run, monkeypatch):
    monkeypatch.setattr(stochastic, "audit", partial(stochastic.audit, runs=100))  # it has no flag
    images, labels = (array[:60] for array in data.digits())
    images = images.reshape(-1, 4, 2, 4, 2).mean(axis=(2, 4)).reshape(-1, 16)
    np.save("images.npy", images)
    np.save("labelled.npy", np.column_stack([images, labels % 3]))
    Path("text.txt").write_text("abba cab " * 300)
    metrics = run(name, f"--epochs 1 {TINY[name]}")
    numbers = [value for value in metrics.values() if isinstance(value, float)]
    assert numbers and np.isfinite(numbers).all()


def test_the_headline_on_files_like_mnists(run):
    rng = np.random.default_rng(0)
    for split, rows in (("train", 300), ("t10k", 20)):
        pixels = rng.integers(0, 256, (rows, 28, 28), np.uint8).tobytes()
        header = struct.pack(">4I", 0x803, rows, 28, 28)
        Path(f"{split}-images-idx3-ubyte").write_bytes(header + pixels)
        Path(f"{split}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2I", 0x801, rows) + bytes(rows)
        )
    metrics = run("rbm_cd", "--data mnist --data-dir . --epochs 1 --ais-steps 5 --ais-chains 5")
    assert metrics["log_partition_method"] == "ais"
    assert np.isfinite(metrics["test_log_likelihood"])


def test_evaluation_is_under_a_fifth_of_the_headlines_launches(run, transfers, monkeypatch):
    fit, in_evaluation = models.RBM.fit, []

    def counting_fit(*args, evaluate, **options):
        def counted():
            before = transfers.kernels
            metrics = evaluate()
            in_evaluation.append((before, transfers.kernels))
            return metrics

        transfers.reset()
        model = fit(*args, evaluate=counted, **options)
        if transfers.counted:
            assert 0 < sum(end - start for start, end in in_evaluation) < transfers.kernels / 5
        return model

    monkeypatch.setattr(models.RBM, "fit", counting_fit)
    assert run("rbm_cd", "--epochs 2")["log_partition_method"] == "exact"
    assert len(in_evaluation) == 2

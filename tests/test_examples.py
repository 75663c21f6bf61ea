"""Every example runs with no flags and beats its baseline; the shared flags do what they say."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import minigrad as mg
from minigrad import data

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
# cp1252 is the encoding of a redirected stream on Windows.
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONIOENCODING": "cp1252"}
EXAMPLES = sorted(path.stem for path in (ROOT / "examples").glob("[a-z]*.py"))

# For each example, two metrics of which the first must be the smaller.
LESS_THAN = {
    "autodiff_tour": ("test_error", "test_error_majority_class"),
    "cd_variance": ("cd_1_late", "unrelated_cd_1_late"),
    "curvature": ("transformed_loss", "sgd_loss"),
    "dbm": ("test_nll", "independent_nll"),
    "dbn": ("test_nll", "independent_nll"),
    "estimators": ("disarm_variance", "reinforce_variance"),
    "fill_gaps": ("gsn_nll", "one_way_nll"),
    "gsn": ("independent_pixels_parzen", "parzen"),
    "gsn_theorem": ("ergodic_total_variation", "not_ergodic_total_variation"),
    "impute": ("dae_error", "baseline_error"),
    "ladder": ("test_error", "supervised_error"),
    "mlp": ("test_error", "baseline_test_error"),
    "rbm_cd": ("independent_log_likelihood", "test_log_likelihood"),
    "rnn_tricks": ("plain_accuracy", "combined_accuracy"),
    "search": ("hartmann6_gp_regret", "hartmann6_random_regret"),
    "sfnn": ("test_nll", "deterministic_nll"),
    "t1t2": ("tuned_error", "initial_error"),
    "tagger": ("fixed_partition_ami", "ami"),
}


def command(name, out, *flags):
    return [sys.executable, ROOT / "examples" / f"{name}.py", "--out", out, *flags]


def run(name, out, *flags):
    return subprocess.run(
        command(name, out, *flags), env=ENVIRONMENT, capture_output=True, encoding="cp1252"
    )


def metrics(name, out, *flags):
    result = run(name, out, *flags)
    assert result.returncode == 0, result.stderr[-2000:]
    return json.loads((out / "metrics.json").read_text())


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_help_prints(name, tmp_path):
    result = run(name, tmp_path, "--help")
    assert result.returncode == 0 and "--seed" in result.stdout, result.stderr[-2000:]


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_default_run_learns_and_needs_no_tqdm(name, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['tqdm'] = None")
    monkeypatch.setitem(ENVIRONMENT, "PYTHONPATH", f"{ROOT}{os.pathsep}{tmp_path}")
    found = metrics(name, tmp_path)
    smaller, larger = LESS_THAN[name]
    assert found[smaller] < found[larger]
    assert not any(isinstance(value, list | dict) for value in found.values())
    assert list(tmp_path.glob("*.png"))
    if name == "t1t2":
        exact = pytest.approx(found["finite_difference"], rel=1e-3)
        assert (found["implicit_hypergradient"], found["unrolled_hypergradient"]) == (exact, exact)


def test_a_general_boltzmann_machine_beats_independent_pixels(tmp_path):
    flags = "--general --hidden 2 2 --epochs 15 --ais-steps 200 --ais-chains 20"
    found = metrics("dbm", tmp_path, *flags.split())
    assert found["general_nll"] < found["independent_nll"] - 1


@pytest.fixture
def small_mnist(tmp_path):
    """A folder in MNIST's format, with 300 enlarged 8×8 digits in each split."""
    images, labels = data.digits()
    enlarged = np.kron(images.reshape(-1, 8, 8) * 255, np.ones((1, 3, 3)))
    pictures = np.pad(enlarged, [(0, 0), (2, 2), (2, 2)])
    for split, rows in [("train", slice(300)), ("t10k", slice(300, 600))]:
        for kind, array in [("images", pictures[rows]), ("labels", labels[rows])]:
            header = np.array([0x800 + array.ndim, *array.shape], ">u4").tobytes()
            file = tmp_path / f"{split}-{kind}-idx{array.ndim}-ubyte"
            file.write_bytes(header + array.astype(np.uint8).tobytes())
    return tmp_path


def test_tagger_scores_four_classifiers_on_two_textured_digits(small_mnist):
    out, textures = small_mnist / "out", ["--data", "texture2", "--data-dir", small_mnist]
    flags = "--rows 100 --labels 20 --iterations 6 --epochs 1 --class-epochs 1"
    found = metrics("tagger", out, *textures, *flags.split())
    tagger = mg.load(out / "tagger.npz")
    assert (tagger.sizes[1], tagger.n_groups, tagger.n_iterations) == (96, 3, 6)
    assert found["ami"] == found["ami_iteration_6"] and "digit_pixels_ami" in found
    assert all(0 < found[f"{name}_error"] <= 100 for name in ("test", "mlp", "ladder", "convnet"))
    assert (out / "classes.png").exists()
    refused = run("tagger", out, *textures, "--class-epochs", "0", "--ladder-epochs", "2")
    assert refused.stderr.startswith("error: --ladder-epochs does not apply")


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGKILL])
def test_resuming_gives_the_result_of_an_unbroken_run(interruption, tmp_path):
    broken, flags = tmp_path / "broken", ("--epochs", "40", "--hidden", "10")
    with subprocess.Popen(
        command("rbm_cd", broken, *flags),
        env=ENVIRONMENT,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # CI may ignore it
    ) as process:
        while process.poll() is None and not list(broken.glob("*.checkpoint.npz")):
            time.sleep(0.005)
        process.send_signal(interruption)
    assert not (broken / "metrics.json").exists()
    assert "--seed 0, not 1" in run("rbm_cd", broken, *flags, "--resume", "--seed", "1").stderr
    assert metrics("rbm_cd", broken, *flags, "--resume") == metrics("rbm_cd", tmp_path, *flags)


def test_a_rate_of_zero_learns_nothing_and_an_exact_answer_promises_no_wait(tmp_path):
    result = run("dbm", tmp_path, "--lr", "0", "--pretrain-epochs", "0", "--epochs", "2")
    found = json.loads((tmp_path / "metrics.json").read_text())
    assert found["test_nll"] == pytest.approx(found["independent_nll"], abs=0.1)
    assert "Estimating" not in result.stdout


def test_a_saved_rbm_becomes_the_first_layer_of_a_stack(tmp_path):
    metrics("rbm_cd", tmp_path / "rbm", "--epochs", "3")
    first = tmp_path / "rbm" / "rbm.npz"
    flags = ["--first-layer", first, "--hidden", "16", "8", "4", "--pretrain-epochs", "20"]
    found = metrics("dbm", tmp_path, *flags, "--epochs", "1", "--lr", "0")
    assert np.array_equal(mg.load(tmp_path / "dbm.npz").weights[0], mg.load(first).weight)
    assert found["reverse_test_nll"] == pytest.approx(found["test_nll"])  # log Z is exact here
    assert found["layer_2_spread"] > 0.05  # a layer with no RBM of its own has under 0.01


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("gsn", "--epochs 2 --score a.npz"),
        ("gsn_theorem", "--decimal ,"),
        ("rnn_tricks", "--tricks leak --only plain"),
        ("tagger", "--labels 10"),
    ],
)
def test_a_flag_that_the_run_cannot_use_is_refused(name, flags, tmp_path):
    result = run(name, tmp_path / "out", *flags.split())
    assert result.stderr.startswith(f"error: {flags.split()[0]} does not apply")
    assert not (tmp_path / "out").exists()


def test_a_missing_gpu_ends_in_one_line(tmp_path, monkeypatch):
    monkeypatch.setitem(ENVIRONMENT, "CUDA_VISIBLE_DEVICES", "")
    result = run("rbm_cd", tmp_path, "--device", "gpu")
    assert result.returncode == 1
    assert len(result.stderr.splitlines()) == 1
    assert "CuPy" in result.stderr


def test_bad_data_is_named_before_anything_is_written(tmp_path):
    rows = np.zeros((10, 4))
    rows[3, 1] = np.inf
    np.save(tmp_path / "rows.npy", rows)
    result = run("rbm_cd", tmp_path / "out", "--data", tmp_path / "rows.npy")
    assert result.returncode == 1
    assert "inf in row 3" in result.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["fill_gaps", "impute"])
def test_a_filled_table_differs_only_in_its_holes(name, tmp_path):
    days = np.datetime64("2012-01-01") + np.arange(120)
    lines = ["date,kind,x"]
    lines += [f"{d.item():%Y%m%d},{'ab'[t % 2]},{np.sin(t / 5):.2f}" for t, d in enumerate(days)]
    lines[50] = lines[50].rpartition(",")[0] + ","
    (tmp_path / "in.csv").write_text("\n".join([*lines, ",,", ",,"]))
    metrics(name, tmp_path, "--data", tmp_path / "in.csv", "--epochs", "1", "--hidden", "4")
    written = (tmp_path / "filled.csv").read_text().splitlines()
    assert written[:50] + written[51:] == lines[:50] + lines[51:]
    assert abs(float(written[50].removeprefix(lines[50]))) < 5

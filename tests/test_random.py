import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import stats

import minigrad as mg
from minigrad.arrays import devices
from minigrad.random import Generator, Replay

FALSE_ALARM = 1e-6  # of each statistical test below


def host(array):
    return devices.asarray(array, "cpu")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("name", "law"), [("uniform", "uniform"), ("normal", "norm")])
def test_distributions(name, law, dtype, device):
    values = host(getattr(Generator(1), name)((333, 301), dtype))
    assert (values.shape, values.dtype) == ((333, 301), dtype)
    assert stats.kstest(values.ravel(), law).pvalue > FALSE_ALARM
    assert stats.kstest(1.1 * values.ravel(), law).pvalue < FALSE_ALARM


def test_the_two_halves_of_box_muller_are_independent():
    cosines, sines = Generator(2).normal((2, 50_000))
    assert stats.kstest((cosines + sines) / 2**0.5, "norm").pvalue > FALSE_ALARM
    assert stats.kstest((cosines + cosines) / 2**0.5, "norm").pvalue < FALSE_ALARM


@pytest.mark.parametrize("word", [0, 2**64 - 1])
def test_extreme_bits_give_finite_noise_and_respect_certain_units(word):
    rng = Generator(0)
    bits = SimpleNamespace(random_raw=lambda n: np.full(n, word, np.uint64))
    rng._host = SimpleNamespace(bit_generator=bits)
    u = rng.uniform(4)
    assert np.isfinite([np.log(u), np.log(1 - u), np.log(-np.log(u))]).all()
    assert np.isfinite(rng.normal(4096)).all()
    assert rng.bernoulli(np.float32([0, 1])).tolist() == [0, 1]


def test_permutations_are_uniform(device):
    rng = Generator(3)
    _, counts = np.unique(
        [host(rng.permutation(3)) for _ in range(600)], axis=0, return_counts=True
    )
    assert len(counts) == 6
    assert stats.chisquare(counts).pvalue > FALSE_ALARM
    assert stats.chisquare(counts * [1, 1, 1, 2, 2, 2]).pvalue < FALSE_ALARM


def test_categorical_draws_follow_their_probabilities(device):
    p = devices.asarray(np.tile(np.float32([0, 0.2, 0.5, 0.3]), (3000, 1)))
    counts = host(Generator(4).categorical(p)).sum(axis=0)
    assert counts[0] == 0
    assert stats.chisquare(counts[1:], [600, 1500, 900]).pvalue > FALSE_ALARM
    assert stats.chisquare(counts[:0:-1], [600, 1500, 900]).pvalue < FALSE_ALARM


def test_a_seed_repeats_a_stream_but_not_a_draw(device):
    a, b = Generator(5), Generator(5)
    first, second = host(a.uniform(4)), host(a.uniform(4))
    assert not np.array_equal(first, second)
    assert_array_equal([host(b.uniform(4)), host(b.uniform(4))], [first, second])


def test_state_and_pickle_continue_the_stream(device):
    rng = Generator(5)
    rng.integers(10, 3)
    state, twin = rng.state, pickle.loads(pickle.dumps(rng))
    expected = host(rng.integers(1000, 5))
    rng.state = state
    assert_array_equal(host(rng.integers(1000, 5)), expected)
    assert_array_equal(host(twin.integers(1000, 5)), expected)


def test_replay_repeats_draws_and_then_steps_aside():
    own, reference, replay = Generator(1), Generator(1), Replay()
    with replay:
        first = own.uniform(2), mg.random.normal(2).numpy()
    own.uniform(2)
    with replay:
        assert_array_equal((own.uniform(2), mg.random.normal(2).numpy()), first)
    assert_array_equal(own.uniform(2), reference.uniform(6)[4:])


def test_threads_and_numpy_are_left_alone():
    numpy_state = np.random.get_bit_generator().state["state"]["pos"]
    mg.seed(1)
    thread = threading.Thread(target=lambda: (mg.seed(2), mg.random.uniform(3)))
    thread.start()
    thread.join()
    assert_array_equal(mg.random.uniform(3).numpy(), Generator(1).uniform(3))
    assert np.random.get_bit_generator().state["state"]["pos"] == numpy_state


def draw():
    return mg.random.uniform(3).tolist()


def test_the_main_threads_seed_restarts_workers_on_streams_of_their_own():
    with ThreadPoolExecutor(1) as a, ThreadPoolExecutor(1) as b:

        def run(seed):
            mg.seed(seed)
            return [a.submit(draw).result(), b.submit(draw).result(), draw()]

        first = run(0)
        assert run(0) == first
        assert len(np.unique([*first, *run(1)], axis=0)) == 6
        assert first[2] == Generator(0).uniform(3).tolist()
        a.submit(mg.seed, 7).result()  # a worker's own seed outlasts the main thread's
        assert run(0)[0] == Generator(7).uniform(3).tolist()


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_fork_restarts_only_the_streams_that_have_no_seed():
    program = """
import os, minigrad as mg
streams = mg.random.current(), mg.random.Generator(), mg.random.Generator(0)
for _ in range(2):
    if not os.fork():
        print(*(stream.draw_seed() for stream in streams), flush=True)
        os._exit(0)
    os.wait()
"""
    first, second = np.reshape(
        subprocess.check_output([sys.executable, "-c", program]).split(), (2, 3)
    )
    assert (first == second).tolist() == [False, False, True]


def test_minibatches_are_the_same_when_replayed(device):
    rows = mg.tensor(np.arange(20.0))

    def batches():
        return rows[mg.random.integers(20, (20,))], rows[mg.random.permutation(20)]

    def run(f):
        mg.seed(0)
        return [[batch.tolist() for batch in f()] for _ in range(4)]

    replayed = mg.jit(batches, strict=True)
    found = run(replayed)
    assert found == run(batches) and found[2] != found[3] and replayed.replays
    assert sorted(found[3][1]) == rows.tolist()


def test_each_row_of_vmap_has_its_own_permutation():
    mg.seed(0)
    a, b = mg.raw(mg.vmap(lambda x: x + mg.random.permutation(20))(np.zeros(2))).tolist()
    assert a != b and sorted(a) == sorted(b) == list(range(20))

"""Time the gradients of small programs beside other libraries: python benchmarks/gradients.py

Each figure is minigrad's time ÷ the other library's, in float64, so below 1 is faster. "plain" is
`mg.grad` and "replayed" is `mg.jit` of that. PyTorch and HIPS autograd run eagerly, and JAX is
compiled by `jax.jit`, which unrolls loops, so they are short. Each library has its own process,
since importing one can change how memory is allocated for all. Use a quiet machine.
"""

import argparse
import json
import subprocess
import sys
import time
from importlib.util import find_spec

import numpy as np

OURS, PEERS = ("plain", "replayed"), ("torch", "autograd", "jax")

FIRST_GRADIENT = {
    "minigrad": "import minigrad as mg; mg.grad(lambda x: x * x)(3.0)",
    "torch": "import torch; x = torch.tensor(3.0, requires_grad=True); (x * x).backward()",
}

# A program takes a module like NumPy and a function that makes a constant of a random array.
# It returns a function to differentiate, and the shape of its argument.


def curve_fit(xp, constant):
    """The squared error of a damped wave at 100 times."""
    t, y = constant(100), constant(100)
    return lambda p: xp.sum((p[0] * xp.exp(-p[1] * t) * xp.cos(p[2] * t + p[3]) - y) ** 2), (4,)


def softmax_regression(xp, constant):
    x, labels = constant(200, 30), constant(200, 10)

    def loss(w):
        logits = x @ w
        return xp.mean(xp.log(xp.sum(xp.exp(logits), axis=1)) - xp.sum(logits * labels, axis=1))

    return loss, (30, 10)


def recurrence(xp, constant):
    """A recurrent network of 16 units, run for 30 steps."""
    inputs = [constant(16) for _ in range(30)]

    def loss(w):
        h = inputs[0]
        for x in inputs:
            h = xp.tanh(w @ h + x)
        return h @ h

    return loss, (16, 16)


def pendulum(xp, constant):
    """The final angle after 12 steps, as a function of the first angle, gravity and friction."""

    def angle(p):
        theta, gravity, friction, speed = p[0], p[1], p[2], 0.0
        for _ in range(12):
            speed = speed - 0.05 * (gravity * xp.sin(theta) + friction * speed)
            theta = theta + 0.05 * speed
        return theta

    return angle, (3,)


def mixture(xp, constant):
    """The log-likelihood of 300 points under 5 Gaussians in the plane."""
    points = constant(300, 1, 2)

    def log_likelihood(means):
        squares = xp.sum((points - means) ** 2, axis=2)
        return xp.sum(xp.log(xp.mean(xp.exp(-squares / 2), axis=1)))

    return log_likelihood, (5, 2)


def denoising(xp, constant):
    """The total variation of a 32 × 32 image, plus its distance from a noisy one."""
    noisy = constant(32, 32)

    def energy(u):
        down, across = u[1:, :-1] - u[:-1, :-1], u[:-1, 1:] - u[:-1, :-1]
        return xp.sum(xp.sqrt(down**2 + across**2 + 1e-3)) + xp.sum((u - noisy) ** 2)

    return energy, (32, 32)


def low_rank(xp, constant):
    target = constant(40, 40)
    return lambda u: xp.mean((u @ u.T - target) ** 2), (40, 4)


def portfolio(xp, constant):
    """Return over risk, for 50 assets."""
    returns, covariance = constant(50), constant(50, 50)
    return lambda w: returns @ w / xp.sqrt(w @ covariance @ w), (50,)


PROGRAMS = [
    curve_fit,
    softmax_regression,
    recurrence,
    pendulum,
    mixture,
    denoising,
    low_rank,
    portfolio,
]


def tools(library):
    """A library's NumPy, its conversion of an array, and its `grad`."""
    if library == "torch":
        import torch

        def grad(f):
            return lambda x: torch.autograd.grad(f(x.requires_grad_()), x)[0]

        return torch, torch.from_numpy, grad
    if library == "autograd":
        import autograd
        import autograd.numpy

        return autograd.numpy, np.asarray, autograd.grad
    if library == "jax":
        import jax

        def compiled(f):
            slope = jax.jit(jax.grad(f))
            return lambda x: slope(x).block_until_ready()

        jax.config.update("jax_enable_x64", True)
        return jax.numpy, jax.numpy.asarray, compiled
    import minigrad as mg

    return np, np.asarray, mg.grad if library == "plain" else lambda f: mg.jit(mg.grad(f))


def seconds(function, *args):
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def measure(library):
    """For each program, the median time of a gradient, and that gradient."""
    xp, convert, grad = tools(library)
    rng, found = np.random.default_rng(0), {}

    def constant(*shape):
        return convert(rng.uniform(0, 0.2, shape))

    for program in PROGRAMS:
        f, shape = program(xp, constant)
        slope, x = grad(f), constant(*shape)
        times = [seconds(slope, x) for _ in range(120)]
        found[program.__name__] = np.median(times[20:]), slope(x).tolist()
    return found


def python(*arguments):
    return subprocess.check_output([sys.executable, *arguments])


def print_ratios(times, ours, peers):
    print(f"\n{ours:20}{'µs':>8}", *(f"{'÷ ' + peer:>11}" for peer in peers))
    ratios = np.array([times[ours] / times[peer] for peer in peers]).T
    for program, own, row in zip(PROGRAMS, times[ours], ratios, strict=True):
        print(f"{program.__name__:20}{own * 1e6:8.0f}", *(f"{ratio:11.2f}" for ratio in row))
    print(f"{'geometric mean':28}", *(f"{x:11.2f}" for x in np.exp(np.log(ratios).mean(axis=0))))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2, help="the fastest round counts")
    parser.add_argument("--only", choices=OURS + PEERS, help="print one library's times as JSON")
    options = parser.parse_args()
    if options.only:
        print(json.dumps(measure(options.only)))
        return

    peers = [peer for peer in PEERS if find_spec(peer)]
    if not peers:
        sys.exit(f"install at least one of {', '.join(PEERS)}")
    times = dict.fromkeys([*OURS, *peers], np.inf)
    for _ in range(options.rounds):
        found = {library: json.loads(python(__file__, "--only", library)) for library in times}
        for library, results in found.items():
            times[library] = np.minimum(times[library], [taken for taken, _ in results.values()])
            for name, (_, gradient) in results.items():
                np.testing.assert_allclose(gradient, found["plain"][name][1], 1e-6, 1e-12)
    for ours in OURS:
        print_ratios(times, ours, peers)

    print("\nfrom a cold start to a first gradient")
    for library, code in FIRST_GRADIENT.items():
        if find_spec(library):
            print(f"{library:20}{min(seconds(python, '-c', code) for _ in range(3)):8.2f} s")


if __name__ == "__main__":
    main()

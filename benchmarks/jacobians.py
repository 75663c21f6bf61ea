"""Time Jacobians and per-example gradients beside torch.func: python benchmarks/jacobians.py

Both libraries work in float64 and take turns, round after round. torch.func gets the faster of
`jacrev` and `jacfwd`; `mg.jacobian` chooses for itself. Use a quiet machine.
"""

import argparse
import os
import time

import numpy as np
import scipy.optimize
import torch

import minigrad as mg

rng = np.random.default_rng(0)


def dense(xp, wrap):
    a = wrap(np.random.default_rng(0).normal(size=(200, 200)) / 200**0.5)
    return lambda x: xp.tanh(a @ xp.sin(a @ x))


def logistic_loss(xp, wrap):
    a = wrap(np.random.default_rng(0).normal(size=(500, 300)) / 300**0.5)
    return lambda w: xp.log1p(xp.exp(a @ w)).sum() + (w * w).sum()


def residuals(xp, wrap):
    t = np.linspace(0, 4, 5000)
    t, y = (
        wrap(t),
        wrap(2.5 * np.exp(-1.3 * t) + 0.5 + np.random.default_rng(0).normal(0, 0.1, 5000)),
    )
    return lambda p: p[0] * xp.exp(-p[1] * t) + p[2] - y


def trajectory(xp, wrap):
    """Lotka-Volterra by 50 steps of Runge-Kutta: 51 × 2 results for 4 parameters."""

    def slope(y, p):
        return xp.stack([p[0] * y[0] - p[1] * y[0] * y[1], p[2] * y[0] * y[1] - p[3] * y[1]])

    def solve(p, h=0.1):
        path = [wrap(np.array([1.0, 0.5]))]
        for _ in range(50):
            y = path[-1]
            k1 = slope(y, p)
            k2 = slope(y + h / 2 * k1, p)
            k3 = slope(y + h / 2 * k2, p)
            k4 = slope(y + h * k3, p)
            path.append(y + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4))
        return xp.stack(path).reshape(-1)

    return solve


def jacobian_row(build, x):
    ours, theirs = build(np, np.asarray), build(torch, torch.tensor)
    modes = torch.func.jacrev(theirs), torch.func.jacfwd(theirs)
    return lambda: mg.jacobian(ours)(x), [lambda f=f: f(torch.tensor(x)) for f in modes]


def hessian_row(build, x):
    ours, theirs = build(np, np.asarray), build(torch, torch.tensor)
    modes = torch.func.hessian(theirs), torch.func.jacrev(torch.func.jacrev(theirs))
    return lambda: mg.hessian(ours)(x), [lambda f=f: f(torch.tensor(x)) for f in modes]


def per_example_row():
    """A network of 64-32-10 units, with the softmax loss."""
    weights = [rng.normal(size=shape) / 8 for shape in [(64, 32), (32,), (32, 10), (10,)]]
    batch = rng.normal(size=(256, 64)), np.eye(10)[rng.integers(0, 10, 256)]

    def loss_in(xp):
        def loss(weights, x, target):
            logits = xp.tanh(x @ weights[0] + weights[1]) @ weights[2] + weights[3]
            return xp.log(xp.exp(logits).sum()) - (logits * target).sum()

        return loss

    ours = mg.vmap(mg.grad(loss_in(np)), (None, 0, 0))
    theirs = torch.func.vmap(torch.func.grad(loss_in(torch)), (None, 0, 0))
    arguments = list(map(torch.tensor, weights)), *map(torch.tensor, batch)
    return lambda: ours(weights, *batch)[0], [lambda: theirs(*arguments)[0]]


def least_squares_row(wrap):
    """The rival here is SciPy's own finite differences."""
    f, start = residuals(np, np.asarray), np.ones(3)
    ours = wrap(mg.jacobian(f))

    def fit(jacobian):
        return scipy.optimize.least_squares(f, start, jacobian).x

    return lambda: fit(ours), [lambda: fit("2-point")]


ROWS = {
    "Jacobian 200×200": lambda: jacobian_row(dense, rng.normal(size=200)),
    "Hessian 300×300": lambda: hessian_row(logistic_loss, rng.normal(size=300)),
    "Jacobian of 5,000 residuals for 3 parameters": lambda: jacobian_row(residuals, np.ones(3)),
    "Jacobian 102×4 through an ODE solver": lambda: jacobian_row(trajectory, rng.uniform(1, 2, 4)),
    "256 per-example gradients": per_example_row,
    "least_squares, against SciPy's finite differences": lambda: least_squares_row(lambda f: f),
    "the same, with the Jacobian under `jit`": lambda: least_squares_row(mg.jit),
}


def milliseconds(run, seconds, clock):
    start, calls = clock(), 0
    while not calls or clock() - start < seconds:
        run()
        calls += 1
    return (clock() - start) / calls * 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.1, help="for each library in a round")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    args = parser.parse_args()
    clock = time.process_time if args.cpu_time else time.perf_counter
    threads = int(os.environ.get("OPENBLAS_NUM_THREADS", os.cpu_count()))
    torch.set_num_threads(threads)

    print(f"NumPy {np.__version__}, PyTorch {torch.__version__}, {threads} threads.", end=" ")
    print(f"Medians of {args.rounds} rounds, in ms.\n")
    print("| work | minigrad | torch.func | ratio |\n|---|---|---|---|")
    for name, build in ROWS.items():
        ours, rivals = build()
        for rival in rivals:
            np.testing.assert_allclose(ours(), np.asarray(rival()), rtol=1e-6, atol=1e-9)
        theirs = min(rivals, key=lambda run: milliseconds(run, args.seconds, clock))
        times = []
        for run in [ours, theirs] * args.rounds:
            time.sleep(0.15 if threads > 1 else 0)  # idle BLAS threads spin for a while
            times.append(milliseconds(run, args.seconds, clock))
        ours, theirs = np.array(times[::2]), np.array(times[1::2])
        figures = np.median([ours, theirs, ours / theirs], axis=1)
        print("| {} | {:.3g} | {:.3g} | {:.2f} |".format(name, *figures), flush=True)


if __name__ == "__main__":
    main()

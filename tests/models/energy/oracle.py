"""Tiny random machines, and their exact distributions by brute force in plain NumPy."""

import itertools

import numpy as np
from hypothesis import strategies as st
from scipy import stats
from scipy.special import expit, logsumexp

import minigrad as mg
from minigrad import models

seeds = st.integers(0, 2**16)
rbms = st.builds(lambda v, h, seed: tiny("rbm", [v, h], seed), *[st.integers(1, 3)] * 2, seeds)
dbms = st.builds(
    lambda sizes, seed: tiny("dbm", sizes, seed),
    st.lists(st.integers(1, 2), min_size=3, max_size=5),
    seeds,
)
general = st.builds(
    lambda v, h, seed: tiny("general", [v, h], seed), st.integers(2, 3), st.integers(0, 2), seeds
)
machines = st.one_of(rbms, dbms, general)


def build(kind, sizes, **options):
    if kind in ("dbm", "dbn"):
        return getattr(models, kind.upper())(sizes, **options)
    return (models.RBM if kind == "rbm" else models.BoltzmannMachine)(*sizes, **options)


def parameters(model):
    return {name: parameter.numpy() for name, parameter in model.named_parameters()}


def tiny(kind, sizes, seed=0, scale=1.5):
    """A float64 machine with random parameters, and a random base distribution."""
    mg.seed(seed)
    model, rng = build(kind, sizes, seed=seed, dtype=np.float64), np.random.default_rng(seed)
    model.load_state_dict({k: rng.normal(0, scale, v.shape) for k, v in parameters(model).items()})
    for offset in getattr(model, "offsets", []):
        offset.edit()[...] = rng.uniform(0.2, 0.8, offset.shape)
    return model


MEAN, SIGMA = np.array([100.0, -3.0]), np.array([20.0, 0.01])


def gaussian_rbm():
    """Two visible units that read their columns by `MEAN` and `SIGMA`, and three hidden ones."""
    rbm = models.RBM(2, 3, visible="gaussian", dtype=np.float64, seed=0)
    rbm.load_state_dict(tiny("rbm", [2, 3], scale=0.7).state_dict())
    rbm.scaler.load_state_dict({"mean": MEAN, "scale": 2 * SIGMA, "log_std": np.log([0.5, 0.5])})
    return rbm


def states(n):
    return np.array(list(itertools.product([0.0, 1.0], repeat=n))).reshape(2**n, n)


def codes(x):
    """The row of `states` that each row of `x` equals."""
    return (x @ 2 ** np.arange(x.shape[1])[::-1]).astype(int)


def quadratic_form(model):
    """U and b, such that E(x) = −xᵀUx − bᵀx over all of the machine's units."""
    p = parameters(model)
    bias = np.concatenate([value for name, value in p.items() if "bias" in name])
    if isinstance(model, models.BoltzmannMachine):
        return np.triu(p["weight"], 1), bias
    upper, at = np.zeros((len(bias), len(bias))), 0
    for w in (value for name, value in p.items() if "weight" in name):
        upper[at : at + len(w), at + len(w) : at + sum(w.shape)] = w
        at += len(w)
    return upper, bias


def joint(model, beta=1.0):
    """Every state of all the units, its probability at that β, and log Z."""
    upper, bias = quadratic_form(model)
    x, mean = states(len(bias)), np.concatenate([offset.numpy() for offset in model.offsets])
    base = np.log((mean + 1e-3) / (1 - mean + 1e-3))
    log_p = beta * (((x @ upper) * x).sum(axis=1) + x @ bias) + (1 - beta) * x @ base
    return x, np.exp(log_p - logsumexp(log_p)), logsumexp(log_p)


def marginal(model, columns, beta=1.0):
    x, p, _ = joint(model, beta)
    return np.bincount(codes(x[:, columns]), p)


def visible_distribution(model):
    return marginal(model, slice(model.n_visible))


def chain_distribution(model, beta=1.0):
    """The distribution of the units that the machine's chains hold."""
    if isinstance(model, models.DBM):
        return marginal(model, np.repeat(np.arange(len(model.sizes)), model.sizes) % 2 == 0, beta)
    return marginal(model, slice(model.n_visible if isinstance(model, models.RBM) else None), beta)


def conditional(a, x):
    """P(x_j | a_i) for independent binary units, as a matrix over i and j."""
    return np.where(x[None] == 1, expit(a[:, None]), expit(-a[:, None])).prod(axis=-1)


def draw(p, n):
    """n exact samples of a distribution over `states`."""
    rows = np.random.default_rng(mg.random.current().draw_seed()).choice(len(p), n, p=p)
    return states(len(p).bit_length() - 1)[rows]


def follows(x, p):
    """Whether independent rows fit `p`. Exact binomial tests, with a false alarm under 10⁻⁷."""
    counts, law = np.bincount(codes(x), minlength=len(p)), stats.binom(len(x), p.clip(0, 1))
    return bool(np.minimum(law.cdf(counts), law.sf(counts - 1)).min() > 1e-7 / (2 * len(p)))


def flat_gradient(model, value):
    return np.concatenate([g.numpy().ravel() for g in mg.gradients(value, model.parameters())])


def exact_gradient(model, v):
    """∂/∂θ of the mean −log P(v), by central differences on the brute-force likelihood."""
    result = []
    for parameter in model.parameters():
        for index in np.ndindex(parameter.shape):
            ends = []
            for step in (1e-5, -2e-5, 1e-5):
                parameter.edit()[index] += step
                ends.append(-np.log(visible_distribution(model)[codes(v)]).mean())
            result.append((ends[0] - ends[1]) / 2e-5)
    return np.array(result)

"""More files of format 1: variants of the models, interrupted runs, and a search's trial log.

The release wrote them, with this file copied into its tree: `python -m tests.saved.runs`. What each
computes is in `runs.json`.
"""

import contextlib

import numpy as np

import minigrad as mg
from minigrad import models, nn, optim, stochastic
from tests.saved.make import BRIEFLY, FOLDER, LABELS, MODELS, TEXTS, X, write_outputs

REAL = np.sin(np.arange(48, dtype=np.float32)).reshape(8, 6)
ROLLS = np.eye(4, dtype=np.float32)[TEXTS]


class Own(nn.Module):
    """A user's class. Format 1 lacks its private attributes and its function."""

    def __init__(self, width, gain=2.0):
        self.body = nn.Sequential(nn.Linear(6, width), nn.Identity(), nn.LayerNorm(width))
        self.head, self.activation = nn.Linear(width, 3), lambda x: np.tanh(x)
        self._gain, self._shift = gain, mg.full(6, 0.25)

    def forward(self, x):
        return self._gain * self.head(self.activation(self.body(self.as_input(x) - self._shift)))


def forward(x):
    return lambda model: model.eval()(x).numpy()


def reconstruction(model):
    return model.reconstruct(REAL)


def tagger_masks(model):
    first = np.stack([X / 2 + 0.25, 0.75 - X / 2])
    return list(model.iterate(mg.tensor(REAL), mg.tensor(first), 2))[-1].masks.numpy()


def convolutional_ladder():
    return models.Ladder([(1, 2, 3), ("conv", 2, 2, "full"), "pool", "mean", 3])


# As in `make.MODELS`. A model with no data is saved untrained.
VARIANTS = {
    "gaussian_rbm": (
        lambda: models.RBM(6, 3, visible="gaussian"),
        (REAL,),
        lambda model: model.log_likelihood(REAL),
    ),
    "gaussian_dbn": (
        lambda: models.DBN([6, 3, 2], visible="gaussian"),
        (REAL,),
        lambda model: model.log_likelihood(REAL),
    ),
    "gaussian_dae": (lambda: models.DAE(6, 3, output="gaussian"), (REAL,), reconstruction),
    "gaussian_gsn": (
        lambda: models.GSN(6, [3], output="gaussian", corruption=models.MaskingCorruption(0.3)),
        (REAL,),
        lambda model: model.transform(REAL),
    ),
    "gaussian_sfnn": (
        lambda: models.SFNN([6, 3, 2], output="gaussian", estimator=stochastic.Identity()),
        (X, REAL[:, :2]),
        lambda model: model(X, draw=mg.sigmoid).numpy(),
    ),
    "gaussian_tagger": (
        lambda: models.Tagger([6, 3, 2], output="gaussian", n_groups=2),
        (REAL,),
        tagger_masks,
    ),
    "bernoulli_rnn": (
        lambda: models.OneWayRNN(4, 2, output="bernoulli", cell="tanh", leak=0.5, n_readout=2),
        (ROLLS,),
        lambda model: model.log_likelihood(ROLLS),
    ),
    "convolutional_ladder": (
        convolutional_ladder,
        (X.reshape(8, 1, 2, 3), LABELS),
        lambda model: model.predict_proba(X.reshape(8, 1, 2, 3)),
    ),
    "untrained_rbm": (lambda: models.RBM(6, 3), None, lambda model: model.log_likelihood(X)),
    "untrained_dae": (lambda: models.DAE(6, 3), None, lambda model: model.reconstruct(X)),
    "own_class": (lambda: Own(4, gain=3.0), None, forward(X)),
    "recurrent_layer": (
        lambda: nn.RNN(4, 2, 2, "relu", bidirectional=True),
        None,
        lambda model: model(ROLLS[:2])[0].numpy(),
    ),
}

# By name: the model's key in `make.MODELS`, and the options of its `fit`.
FITS = {name: (name, {}) for name in MODELS if name != "one_gram"} | {
    "rbm_cd": ("rbm", {"method": "cd", "k": (1, 3), "momentum": 0.5}),
    "rbm_tempering": ("rbm", {"method": "tempering"}),
}


class InterruptError(Exception):
    """Stands for a kill."""


def fit(name, folder, interrupt=False, epochs=3):
    """Resume a run of 3 epochs. An interruption comes after 2, in a stack during the second RBM."""
    key, options = FITS[name]
    new, data, output = MODELS[key]
    calls = iter(range(5 if key == "dbn" else 2))

    def evaluate():
        if interrupt and next(calls, None) is None:
            raise InterruptError
        return {}

    where = {"checkpoint": folder / f"{name}.npz", "resume": True}
    model = new().fit(*data, epochs=epochs, batch_size=4, evaluate=evaluate, **where, **options)
    return model, output(model)


def train(name, folder, epochs):
    """Resume full-batch training, whose result does not depend on shuffling."""
    net, options = Own(4), {}
    penalty = mg.tensor(np.float32(0.1), requires_grad=True)

    def error(x, labels):
        return nn.cross_entropy(net(x), labels)

    def loss(x, labels):
        return error(x, labels) + penalty * (net.head.weight**2).sum()

    if name == "newton":
        optimizer = optim.Newton(net.parameters(), damping=1.0, iterations=3)
    else:
        optimizer = optim.SGD(net.parameters(), lr=0.1, momentum=0.5)
    if name == "t1t2":
        tuner = optim.Adam([penalty], lr=0.02)
        optimizer = optim.T1T2(net, optimizer, tuner, error, (REAL[:1], LABELS[:1]), every=1)
    if name == "early_stopping":  # the first epoch stays the best
        values = iter([1.0, 2.0] if epochs == 2 else [3.0, 4.0])
        options = {"stop": optim.EarlyStopping(net, "error")}
        options["evaluate"] = lambda: {"error": next(values)}
    where = {"checkpoint": folder / f"{name}.npz", "resume": True}
    optim.train(net, loss, optimizer, (X, LABELS), epochs=epochs, **where, **options)
    if name == "early_stopping":
        options["stop"].restore_best()
    return net.eval()(X).numpy()


TRAININGS = ["newton", "t1t2", "early_stopping"]
SPACE = {
    "lr": optim.Range(1e-3, 1.0, log=True),
    "width": optim.Range(1, 4, integer=True),
    "activation": [np.tanh, mg.relu, "none"],
}


def objective(lr, width, activation):
    if width == 4:
        raise MemoryError("too wide")
    return (lr - 0.1) ** 2 + width + (activation is np.tanh)


def search(folder, method, trials, objective=objective):
    path = folder / f"{method}.jsonl"
    return optim.search(
        objective, SPACE, trials=trials, method=method, checkpoint=path, resume=True
    )


def main():
    mg.seed(0)
    outputs, folder = {}, FOLDER / "runs"
    for name, (new, data, output) in VARIANTS.items():
        model = new() if data is None else new().fit(*data, **BRIEFLY)
        mg.save(model, FOLDER / f"{name}.npz")
        outputs[name] = output(model)
    mg.save(models.Alphabet("abracadabra", 4), FOLDER / "alphabet.npz")
    for name in FITS:
        with contextlib.suppress(InterruptError):
            fit(name, folder, interrupt=True)
    for name in TRAININGS:
        train(name, folder, 2)
    for method in ("gp", "grid"):
        outputs[method] = np.array([trial.value for trial in search(folder, method, 12).trials])

    kept = {path: path.read_bytes() for path in folder.iterdir()}
    outputs |= {f"resumed {name}": fit(name, folder)[1] for name in FITS}
    outputs |= {f"resumed {name}": train(name, folder, 4) for name in TRAININGS}
    for path, content in kept.items():
        path.write_bytes(content)
    write_outputs("runs.json", outputs)


if __name__ == "__main__":
    main()

"""Write the files of format 1 that every later release must open: `python -m tests.saved.make`.

Each object goes to `<name>.npz` in this folder, and what it computes goes to `outputs.json`. Once
a release is out, its files are a promise to its users: add new ones, and leave the old as they are.
"""

import json
from pathlib import Path

import numpy as np

import minigrad as mg
from minigrad import models, nn, optim

FOLDER = Path(__file__).parent

# Fixed by formulas, because NumPy does not promise that a seed's numbers stay the same.
X = (np.arange(48).reshape(8, 6) ** 2 % 7 < 2).astype(np.float32)
LABELS = np.arange(8) % 3
TEXTS = np.arange(40).reshape(8, 5) ** 2 % 7 % 4
BRIEFLY = {"epochs": 2, "batch_size": 4}


def sequence_logits(model):
    return model.eval()(np.eye(4, dtype=np.float32)[TEXTS[:2].T]).numpy()


def tagger_masks(model):
    first = np.stack([X / 2 + 0.25, 0.75 - X / 2])
    return list(model.iterate(mg.tensor(X), mg.tensor(first), 2))[-1].masks.numpy()


# By file name: an untrained model, its data, and an output that draws no random numbers.
MODELS = {
    "rbm": (lambda: models.RBM(6, 3), (X,), lambda model: model.log_likelihood(X)),
    "dbm": (lambda: models.DBM([6, 3, 2]), (X,), lambda model: model.log_likelihood(X)),
    "dbn": (lambda: models.DBN([6, 3, 2]), (X,), lambda model: model.log_likelihood(X)),
    "boltzmann_machine": (
        lambda: models.BoltzmannMachine(6, 2),
        (X,),
        lambda model: model.log_likelihood(X),
    ),
    "dae": (lambda: models.DAE(6, 3), (X,), lambda model: model.reconstruct(X)),
    "gsn": (lambda: models.GSN(6, [3, 2]), (X,), lambda model: model.transform(X)),
    "sfnn": (
        lambda: models.SFNN([6, 3, 2]),
        (X, X[:, :2]),
        lambda model: model(X, draw=mg.sigmoid).numpy(),
    ),
    "transformed_mlp": (
        lambda: models.TransformedMLP([6, 3, 3]),
        (X, LABELS),
        lambda model: model.predict_proba(X),
    ),
    "ladder": (lambda: models.Ladder([6, 4, 3]), (X, LABELS), lambda model: model.predict_proba(X)),
    "tagger": (lambda: models.Tagger([6, 4, 3], n_groups=2), (X,), tagger_masks),
    "one_gram": (lambda: models.OneGram(4), (TEXTS,), lambda model: model.log_likelihood(TEXTS)),
    "one_way_rnn": (lambda: models.OneWayRNN(4, 2), (TEXTS,), sequence_logits),
    "bidirectional_rnn": (
        lambda: models.BidirectionalRNN(4, 2, cell="lstm"),
        (TEXTS,),
        sequence_logits,
    ),
    "bidirectional_nade": (
        lambda: models.BidirectionalNADE(4, 2, cell="tanh"),
        (TEXTS,),
        sequence_logits,
    ),
}


def new_net():
    net = nn.Sequential(
        nn.Unflatten(1, (1, 2, 3)),
        nn.Conv2d(1, 2, 2, bias=False),
        nn.BatchNorm2d(2),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(4, 3),
    )
    return {"net": net, "optimizer": optim.Adam(net.parameters(), lr=0.1)}


def train(net, optimizer, **options):
    """Full-batch training, whose result depends on the optimiser's state but not on shuffling."""

    def loss(x, labels):
        return nn.cross_entropy(net(x), labels)

    optim.train(net, loss, optimizer, (X, LABELS), **options)
    return net.eval()(X).numpy()


def write_outputs(file_name, outputs):
    """JSON with a line for each array."""
    lines = [
        f'"{name}": {json.dumps(out.astype(float).round(7).tolist())}'
        for name, out in outputs.items()
    ]
    (FOLDER / file_name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    mg.seed(0)
    outputs = {}
    for name, (new, data, output) in MODELS.items():
        model = new().fit(*data, **BRIEFLY)
        mg.save(model, FOLDER / f"{name}.npz")
        outputs[name] = output(model)

    run = new_net()
    train(**run, epochs=2, checkpoint=FOLDER / "checkpoint.npz")
    mg.save(run, FOLDER / "net.npz")
    outputs["net"] = train(**run, epochs=1)  # one more step, from either file
    write_outputs("outputs.json", outputs)


if __name__ == "__main__":
    main()

"""Write the files of format 2, into `format_2/`: `python -m tests.saved.second_format`.

Release 0.2.0 wrote them, with this file copied into its tree. They are all that `make.py` and
`runs.py` describe, and the kinds of model that the release added.
"""

import numpy as np

import minigrad as mg
from minigrad import models
from minigrad.distributions import Categorical
from tests.saved import make, runs
from tests.saved.make import LABELS, TEXTS, X
from tests.saved.runs import REAL

FOLDER = make.FOLDER / "format_2"
ONE_HOT = np.eye(3, dtype=np.float32)[TEXTS[:, :2] % 3].reshape(8, 6)
SERIES = REAL.reshape(4, 6, 2) * 10 + 3
HOLED = np.where(np.arange(48).reshape(8, 6) % 11 == 0, np.nan, X)

# As in `make.MODELS`.
ADDED = {
    "categorical_rbm": (
        lambda: models.RBM(6, 3, visible=Categorical([3, 3])),
        (ONE_HOT,),
        lambda model: model.log_likelihood(ONE_HOT),
    ),
    "rbm_of_holed_rows": (
        lambda: models.RBM(6, 3),
        (HOLED,),
        lambda model: model.log_likelihood(X),
    ),
    "categorical_sfnn": (
        lambda: models.SFNN([6, 3, 6], output=Categorical([3, 3])),
        (REAL * 5, ONE_HOT),
        lambda model: model(REAL * 5, draw=mg.sigmoid).numpy(),
    ),
    "gaussian_rnn": (
        lambda: models.OneWayRNN(2, 2, output="gaussian"),
        (SERIES,),
        lambda model: model.log_likelihood(SERIES),
    ),
    "gaussian_nade": (
        lambda: models.BidirectionalNADE(2, 2, output="gaussian"),
        (SERIES,),
        lambda model: model.eval()(SERIES.swapaxes(0, 1)).numpy(),
    ),
    "sharp_tagger": (
        lambda: models.Tagger([6, 3, 2], output="gaussian", n_groups=2, head_start=1, mask_noise=3),
        (REAL,),
        runs.tagger_masks,
    ),
    "scaled_ladder": (
        lambda: models.Ladder([6, 4, 3]),
        (REAL * 50, LABELS),
        lambda model: model.predict_proba(REAL * 50),
    ),
    "scaled_mlp": (
        lambda: models.TransformedMLP([6, 3, 3]),
        (REAL * 50, LABELS),
        lambda model: model.predict_proba(REAL * 50),
    ),
}


def main():
    (FOLDER / "runs").mkdir(parents=True)
    make.FOLDER = runs.FOLDER = FOLDER
    runs.VARIANTS = runs.VARIANTS | ADDED
    del runs.VARIANTS["own_class"]  # format 2 refuses its lambda
    make.main()
    runs.main()


if __name__ == "__main__":
    main()

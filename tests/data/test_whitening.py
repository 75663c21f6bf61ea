import numpy as np
import pytest

from minigrad import data


def normalised(images):
    rows = images.reshape(len(images), -1)
    rows = rows - rows.mean(axis=1, keepdims=True)
    return 55 * rows / np.linalg.norm(rows, axis=1, keepdims=True)


def test_new_images_are_whitened_with_the_statistics_of_the_training_set():
    sqrtm = pytest.importorskip("scipy.linalg").sqrtm
    images = np.random.default_rng(0).random((5000, 3, 2, 2)).cumsum(axis=1)
    images.flags.writeable = False
    train, test = images[:2500], images[2500:] ** 2
    covariance = np.cov(normalised(train), rowvar=False, bias=True)
    centred = normalised(test) - normalised(train).mean(axis=0)
    expected = np.linalg.solve(sqrtm(covariance + 0.1 * np.eye(12)), centred.T).T
    white = data.Whitening(train)(test)
    assert (white.shape, white.dtype) == (test.shape, np.float32)
    np.testing.assert_allclose(white.reshape(-1, 12), expected, atol=1e-4)


def test_flat_images_are_all_alike_and_the_wrong_size_is_refused():
    whiten = data.Whitening(data.digits()[0])
    np.testing.assert_allclose(
        whiten(np.full((1, 64), 0.3)), [-whiten.mean @ whiten.matrix], atol=1e-5
    )
    with pytest.raises(ValueError, match="wrong width"):
        whiten(np.ones((2, 3, 4, 4)))
    with pytest.raises(ValueError, match="at most 16384"):
        data.Whitening(np.ones((1, 20000)))

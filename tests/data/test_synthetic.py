import numpy as np
import pytest

from minigrad import data


def test_shapes_are_whole_sprites_with_overlaps_left_out():
    images, groups = data.shapes(600, seed=3)
    assert images.shape == groups.shape == (600, 400)
    assert set(np.unique(images)) == {0, 1}
    assert (images[groups >= 0] == 1).all()
    apart = (images == (groups >= 0)).all(axis=1)
    assert 0 < apart.sum() < 600
    kinds = set()
    for grouping in groups[apart].reshape(-1, 20, 20):
        for number in range(3):
            sprite = grouping == number
            rows = sprite.sum(axis=1)
            kinds.add((int(sprite.any(axis=0).sum()), *rows[rows > 0].tolist()))
    square, triangle = (7, 7, 4, 4, 4, 7, 7), (2, 4, 6, 6, 6, 12, 12)
    assert kinds == {(7, *square), (12, *triangle), (12, *triangle[::-1])}


def test_shapes_reach_every_pixel():
    images, _ = data.shapes(5000)
    assert images.max(axis=0).all()


def test_a_seed_decides_the_shapes():
    assert np.array_equal(data.shapes(5, seed=1)[0], data.shapes(5, seed=1)[0])
    assert not np.array_equal(data.shapes(5, seed=1)[0], data.shapes(5, seed=2)[0])


@pytest.fixture
def blocks():
    """Stand-ins for digits: class c is a block of 8 rows and 5 + c columns at (10, 8)."""
    labels = np.arange(40) % 10
    images = np.zeros((40, 28, 28))
    for image, label in zip(images, labels, strict=True):
        image[10:18, 8 : 13 + label] = 1
    return images.reshape(40, -1), labels


def block(label, shift):
    mask = np.zeros((28, 28), bool)
    mask[10 + shift : 18 + shift, 8 + shift : 13 + label + shift] = True
    return mask.ravel()


def test_one_textured_digit_stays_in_place(blocks):
    images, labels, groups = data.texture_mnist(*blocks, n_digits=1)
    assert (images.dtype, images.shape, labels.shape) == (np.float32, (40, 784), (40, 1))
    assert np.array_equal(groups, [block(label, 0) for label in labels[:, 0]])


def test_the_upper_left_digit_is_in_front(blocks):
    images, labels, groups = data.texture_mnist(*blocks)
    assert images.min() >= 0 and images.max() <= 1
    assert (labels[:, 0] != labels[:, 1]).any()
    for (front, back), grouping in zip(labels, groups, strict=True):
        assert np.array_equal(grouping, np.where(block(front, -2), 1, 2 * block(back, 2)))


def test_grey_pixels_belong_to_no_group():
    _, _, groups = data.texture_mnist(np.full((3, 784), 0.5), [0, 1, 2], n_digits=1)
    assert (groups == -1).all()


def test_backgrounds_are_twenty_plane_waves():
    images, _, _ = data.texture_mnist(np.zeros((400, 784)), np.zeros(400, int))
    images = images.reshape(-1, 28, 28).astype(float)

    def frequency(image):  # a wave obeys Δx[i−1] + Δx[i+1] = 2·cos(ω)·Δx[i]
        steps = np.diff(image, axis=0)
        if np.abs(steps).max() < 1e-6:
            return 0
        cosine = np.sum((steps[:-2] + steps[2:]) * steps[1:-1]) / (2 * np.sum(steps[1:-1] ** 2))
        return round(np.arccos(cosine) * 38 / (2 * np.pi), 2)

    found = {(frequency(image), frequency(image.T)) for image in images}
    assert found == {(f, i + 4 * j) for i, f in enumerate([4, 10, 17, 6, 1]) for j in range(4)}


def test_bad_requests_are_refused(blocks):
    with pytest.raises(ValueError, match="at least 1"):
        data.shapes(0)
    with pytest.raises(ValueError, match="1 or 2"):
        data.texture_mnist(*blocks, n_digits=3)
    with pytest.raises(ValueError, match="784"):
        data.texture_mnist(*data.digits())

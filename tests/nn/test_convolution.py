"""Convolution and pooling against loops over pixels, their plain definitions and differences."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import minigrad as mg
from minigrad import nn
from minigrad.nn.windows import batch_last


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


GEOMETRY = {"kernel": pairs(1, 3), "stride": pairs(1, 3), "dilation": pairs(1, 2)}


@given(padding=pairs(0, 2), **GEOMETRY)
def test_convolution_is_the_sum_in_its_formula(kernel, stride, padding, dilation):
    x, w, b = normal(2, 3, 6, 5), normal(4, 3, *kernel), normal(4)
    out = nn.conv2d(x, w, b, stride, padding, dilation)
    padded = np.pad(x, [(0, 0), (0, 0), *[(p, p) for p in padding]])
    for i, j in np.ndindex(out.shape[2:]):
        corner = padded[:, :, i * stride[0] :: dilation[0], j * stride[1] :: dilation[1]]
        window = corner[:, :, : kernel[0], : kernel[1]]
        np.testing.assert_allclose(out[:, :, i, j], np.einsum("ncab,ocab->no", window, w) + b)


@given(padding=pairs(0, 2), groups=st.sampled_from([1, 2]), **GEOMETRY)
def test_the_transpose_is_the_adjoint(kernel, stride, padding, dilation, groups):
    x, w = normal(2, 4, 6, 5), normal(6, 4 // groups, *kernel)
    out = nn.conv2d(x, w, None, stride, padding, dilation, groups)
    y = normal(*out.shape)
    spans = np.multiply(dilation, np.subtract(kernel, 1)) + 1
    left_over = tuple((np.add(x.shape[2:], np.multiply(2, padding)) - spans) % stride)
    back = nn.conv_transpose2d(y, w, None, stride, padding, left_over, groups, dilation)
    assert (out * y).sum() == pytest.approx((back * x).sum())


@given(**GEOMETRY)
def test_max_pooling_gives_the_gradient_to_the_first_largest_pixel(kernel, stride, dilation):
    x = mg.tensor(normal(6, 5).round()[None], requires_grad=True)  # rounded, so that maxima tie
    out = nn.max_pool2d(x, kernel, stride, 0, dilation)
    g, expected, places = normal(*out.shape), np.zeros(30), np.arange(30).reshape(6, 5)
    for i, j in np.ndindex(out.shape[1:]):
        corner = places[i * stride[0] :: dilation[0], j * stride[1] :: dilation[1]]
        window = corner[: kernel[0], : kernel[1]].ravel()
        expected[window[x.numpy().ravel()[window].argmax()]] += g[0, i, j]
    np.testing.assert_allclose(mg.gradients(out, [x], g)[0].numpy().ravel(), expected)


@pytest.mark.parametrize(
    ("f", "shapes"),
    [
        (lambda x, w, b: nn.conv2d(x, w, b, (2, 1), 1), [(2, 2, 3, 3), (2, 2, 2, 2), (2,)]),
        (lambda x, w: nn.conv2d(x, w, groups=2) ** 2, [(2, 4, 3, 2), (2, 2, 2, 1)]),
        (lambda x, w: nn.conv1d(x, w, padding="same", dilation=2), [(2, 5), (1, 2, 2)]),
        (lambda x, w, b: nn.conv_transpose2d(x, w, b, 2, 1, 1), [(2, 2, 2), (2, 1, 2, 3), (1,)]),
        (lambda x: nn.max_pool2d(x, 3, 2, 1, ceil_mode=True) ** 2, [(1, 2, 4, 3)]),
        (lambda x: nn.avg_pool2d(x, 2, 1, 1, dilation=2) ** 2, [(1, 2, 4, 3)]),
    ],
)
def test_derivatives_to_second_order(f, shapes):
    mg.gradcheck(f, *[normal(*shape) for shape in shapes], order=2)


def test_pooling_by_hand():
    x = -np.arange(9.0).reshape(1, 3, 3)
    assert nn.max_pool2d(x, 2, ceil_mode=True).tolist() == [[[0, -2], [-6, -8]]]
    assert nn.max_pool2d(x - 1, 2, padding=1).tolist() == [[[-1, -2], [-4, -5]]]
    assert nn.avg_pool2d(x, 2, ceil_mode=True).tolist() == [[[-2, -3.5], [-6.5, -8]]]
    assert nn.avg_pool2d(x, 2, dilation=2).tolist() == [[[-4]]]
    assert np.isnan(nn.max_pool2d(np.where(x == -4, np.nan, x), 2)).all()


def convnet():
    block = nn.Conv2d(2, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ReLU(), nn.Dropout(0.1)
    pools = nn.MaxPool2d(2), nn.ConvTranspose2d(3, 2, 2, 2), nn.AvgPool2d(2, padding=1)
    return nn.Sequential(*block, *pools, nn.Flatten(), nn.Linear(18, 3))


def test_memory_order_changes_no_result():
    net, x = convnet().eval(), normal(3, 2, 4, 4).astype(np.float32)
    expected = net(x).numpy()
    for same in batch_last(x), np.asfortranarray(x), x[..., ::-1].copy()[..., ::-1]:
        np.testing.assert_array_equal(net(mg.Tensor(same)).numpy(), expected)


def test_an_empty_batch():
    net = convnet().eval()
    out = net(np.zeros((0, 2, 4, 4)))
    out.sum().backward()
    assert out.shape == (0, 3) and not net[0].weight.grad.any()


def test_a_step_stays_on_the_device_and_in_float32(transfers):
    net, x = convnet(), mg.tensor(normal(3, 2, 4, 4), np.float32)
    loss = nn.cross_entropy(net(x), [0, 1, 2])
    loss.backward()
    if transfers.counted:
        assert transfers.to_host == 0
    assert loss.dtype == np.float32


def test_saving_and_loading(tmp_path):
    net, x = convnet(), normal(3, 2, 4, 4)
    net(x)
    mg.save(net.eval(), tmp_path / "net.npz")
    np.testing.assert_array_equal(mg.load(tmp_path / "net.npz")(x).numpy(), net(x).numpy())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nn.Conv2d(3, 4, 3)(x), "expect 3 channels"),
        (lambda x: nn.Conv2d(2, 4, 5)(x), "does not fit"),
        (lambda x: nn.Conv2d(2, 4, 3)(x[0, 0]), r"expects shape \(N, C, H, W\)"),
        (lambda x: nn.Conv1d(2, 4, 3)(x), r"expects shape \(N, C, L\)"),
        (lambda x: nn.Conv2d(2, 4, 3, 2, "same")(x), "stride of 1"),
        (lambda x: nn.Conv2d(2, 4, 3, padding="full"), "padding"),
        (lambda x: nn.Conv2d(2, 4, (3, 3, 3)), "kernel_size"),
        (lambda x: nn.Conv2d(2, 4, 3, stride=0), "stride"),
        (lambda x: nn.Conv2d(2, 3, 3, groups=2), "multiples of groups"),
        (lambda x: nn.conv2d(x, normal(3, 2, 1, 1), normal(2)), "bias"),
        (lambda x: nn.ConvTranspose2d(2, 2, 3, output_padding=1)(x), "output_padding"),
        (lambda x: nn.ConvTranspose2d(2, 2, 1, padding=2)(x), "leaves no output"),
        (lambda x: nn.MaxPool2d(2, padding=2)(x), "more than half"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(normal(1, 2, 4, 4))

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad import nn


class Tied(nn.Module):
    def __init__(self):
        self.first, self.second = nn.Linear(2, 2), nn.Linear(2, 2, bias=False)
        self.second.weight = self.first.weight
        self.register_buffer("calls", np.zeros(1, int))


def test_tied_weights_count_once_but_keep_both_keys():
    assert [name for name, _ in Tied().named_parameters()] == ["first.weight", "first.bias"]
    assert set(Tied().state_dict()) == {"calls", "first.weight", "first.bias", "second.weight"}
    twin = copy.deepcopy(Tied())
    assert twin.second.weight is twin.first.weight


@pytest.mark.parametrize("x", [[[1, 0]], np.array([[True, False]]), np.array([[1.0, 0.0]])])
def test_plain_input_takes_the_layers_dtype_and_device(x, device):
    layer = nn.Linear(2, 3)
    y = layer(x)
    assert (y.dtype, y.device) == (np.float32, device)
    assert_allclose(y.numpy()[0], layer.weight.numpy()[:, 0] + layer.bias.numpy(), rtol=1e-6)


def test_apply_visits_children_first_and_buffers_are_not_parameters():
    net, seen = Tied(), []
    assert net.apply(seen.append) is net
    assert seen == [net.first, net.second, net]
    assert [name for name, _ in net.named_buffers()] == ["calls"]


def test_slips_that_would_stop_learning_are_errors():
    layer = nn.Linear(2, 2)
    with pytest.raises(TypeError, match="no longer be trained"):
        layer.weight = np.zeros((2, 2))
    with pytest.raises(TypeError, match="float type"):
        layer.to(np.int32)
    with pytest.raises(ValueError, match="whole numbers"):
        nn.Linear(2.5, 2)


def test_a_kept_activation_is_not_state():
    layer = nn.Linear(2, 2)
    layer.last = layer([[1, 2]])
    assert list(layer.state_dict()) == ["weight", "bias"]


def test_wrong_width_is_named():
    with pytest.raises(ValueError, match=r"2 features, got shape \(1, 3\)"):
        nn.Linear(2, 3)([[1, 2, 3]])


def test_a_state_dict_that_does_not_fit_changes_nothing():
    layer = nn.Linear(2, 3)
    before = layer.state_dict()
    with pytest.raises(ValueError, match="bias has shape"):
        layer.load_state_dict({"weight": np.zeros((3, 2)), "bias": np.zeros(1)})
    with pytest.raises(ValueError, match=r"missing \['bias'\], unexpected \['b'\]"):
        layer.load_state_dict({"weight": np.zeros((3, 2)), "b": np.zeros(3)})
    assert_array_equal(layer.weight.numpy(), before["weight"])


def test_to_moves_in_place_and_keeps_integer_buffers(gpu):
    net = Tied()
    weight = net.first.weight
    net.to("cpu").to(np.float64)
    assert (weight.device, weight.dtype, net.calls.dtype) == ("cpu", np.float64, int)


def test_layers_in_a_plain_list_are_not_skipped_in_silence():
    net = nn.Module()
    net.layers = [nn.Linear(1, 1)]
    with pytest.raises(TypeError, match="ModuleList"):
        list(net.parameters())


def test_containers():
    assert len(copy.deepcopy(nn.ModuleList(nn.Linear(1, 1) for _ in range(2)))) == 2
    a, b, c = nn.Linear(1, 2), nn.Linear(2, 3), nn.Linear(3, 1)
    net = nn.Sequential(a, b).append(c).eval()
    assert (len(net), net[-1], list(net[:2]), c.training) == (3, c, [a, b], False)
    assert_array_equal(net([[1]]).numpy(), c(b(a([[1]]))).numpy())
    assert list(nn.ModuleDict({"head": a}).state_dict()) == ["head.weight", "head.bias"]
    assert list(nn.ParameterList([a.bias]).state_dict()) == ["0"]
    with pytest.raises(TypeError, match="holds Modules"):
        nn.Sequential(mg.relu)
    with pytest.raises(ValueError, match="reserved"):
        nn.ModuleDict({"train": a})


def test_a_sequential_takes_names_and_its_slices_keep_them(tmp_path):
    net = nn.Sequential({"wide": nn.Linear(2, 3), "bend": nn.Tanh()}).append(nn.Linear(3, 1))
    assert list(net.state_dict()) == ["wide.weight", "wide.bias", "2.weight", "2.bias"]
    top = net[1:].append(nn.ReLU())
    assert [name for name, _ in top.named_children()] == ["bend", "2", "3"]
    mg.save(net, tmp_path / "net.npz")
    x = np.ones((1, 2))
    assert mg.load(tmp_path / "net.npz")(x).item() == top[:2](net.wide(x)).item()


def test_a_private_name_is_a_buffer_only_if_registered():
    net = nn.Linear(1, 1)
    net.register_buffer("_mean", [2.0])
    net._scratch = mg.zeros(1)
    assert list(net.state_dict()) == ["weight", "bias", "_mean"]
    net.load_state_dict({"weight": [[1]], "bias": [0]})  # as a state dict of version 0.1 has it
    assert net._mean.item() == 2
    net.load_state_dict({"weight": [[1]], "bias": [0], "_mean": [3]})
    assert net._mean.item() == 3


def test_tracked_tensors_are_not_loaded_as_constants():
    net, other = nn.Linear(2, 1), nn.Linear(2, 1)

    def loss(weights):
        net.load_state_dict(weights)
        return net([1, 2]).sum()

    with pytest.raises(RuntimeError, match=r"weight is tracked.*functional_call"):
        mg.grad(loss)(other.state_dict())
    net.load_state_dict(dict(other.named_parameters()))
    with mg.no_grad():
        net.load_state_dict({"bias": 2 * other.bias}, strict=False)
    assert_allclose(net([1, 2]).numpy(), other([1, 2]).numpy() + other.bias.numpy(), atol=1e-6)


def test_a_module_shows_its_present_settings():
    net = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Dropout(0.1))
    net[1].p = 0.2
    assert repr(net).splitlines() == [
        "Sequential(",
        "  (0): Conv2d(in_channels=1, out_channels=2, kernel_size=(3, 3))",
        "  (1): Dropout(p=0.2)",
        ")",
    ]

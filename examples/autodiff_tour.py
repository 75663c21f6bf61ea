"""A tour of automatic differentiation: plain NumPy, higher orders, a custom rule and the graph.

Each result is printed beside an answer that was found another way. The tour fits a logistic
regression (is the digit 5 or more?) by Newton's method and by --epochs steps of gradient descent.
"""

from typing import Any

import numpy as np

import minigrad as mg
from harness import Flags, Folder, Metrics, flags, launch, load_images
from harness.figures import figure, log_scale
from minigrad.arrays import Array, devices

DECAY = 1e-3


def loss(w: Array, x: Array, signs: Array) -> Array:
    """Logistic regression with weight decay. Nothing here knows about minigrad."""
    total: Array = np.mean(np.logaddexp(0, -signs * (x @ w))) + DECAY / 2 * np.sum(w**2)
    return total


def with_bias(rows: Array, labels: Array) -> tuple[Array, Array]:
    """Rows with a 1 appended and labels as ±1, on the device. Unlabelled rows are left out."""
    rows, labels = rows[labels >= 0], labels[labels >= 0]
    x = np.column_stack([rows, np.ones(len(rows))])
    return devices.asarray(x), devices.asarray(np.where(labels >= 5, 1.0, -1.0))


def fit(args: Flags, out: Folder) -> dict[str, Any]:
    """Gradients and Hessians of plain NumPy code: arrays go in, and arrays come out."""
    images = load_images(args, out, labelled=True)
    x, signs = with_bias(images.train[:2000], images.train_labels[:2000])
    start = np.zeros_like(x[0])

    w, newton = start, []
    for _ in range(8):
        value, gradient = mg.value_and_grad(loss)(w, x, signs)
        newton.append(float(value))
        w = w - np.linalg.solve(mg.hessian(loss)(w, x, signs), gradient)

    v, descent = start, []
    largest_curvature = np.linalg.eigvalsh(mg.hessian(loss)(start, x, signs))[-1]
    for _ in range(args.epochs or 200):
        value, gradient = mg.value_and_grad(loss)(v, x, signs)
        descent.append(float(value))
        v = v - gradient / largest_curvature

    with figure(out.path("newton.png"), title="What second derivatives buy") as axes:
        for name, values in {"gradient descent": descent, "Newton's method": newton}.items():
            axes.plot(range(1, len(values) + 1), values, marker=".", label=name)
        log_scale(axes, "x")
        axes.set(xlabel="step", ylabel="training loss")
        axes.legend()

    by_hand = -x.T @ (signs * mg.sigmoid(-signs * (x @ v))) / len(x) + DECAY * v
    test_x, test_signs = with_bias(images.test, images.test_labels)
    return {
        "gradient_error_against_formula": abs(mg.grad(loss)(v, x, signs) - by_hand).max(),
        "loss_newton": loss(w, x, signs),
        "loss_gradient_descent": loss(v, x, signs),
        "test_error": np.mean(np.sign(test_x @ w) != test_signs),
        "test_error_majority_class": np.mean(test_signs != (1 if signs.sum() > 0 else -1)),
    }


def higher_orders(out: Folder) -> dict[str, Any]:
    """A derivative is a function like any other, so it can be differentiated again."""

    def derivative(f: Any) -> Any:  # each entry depends on its own input alone, so sum them
        return mg.grad(lambda x: f(x).sum())

    x = devices.asarray(np.linspace(-4, 4, 401))
    functions: list[Any] = [np.tanh]
    for _ in range(4):
        functions.append(derivative(functions[-1]))
    with figure(out.path("derivatives.png"), title="tanh and its derivatives") as axes:
        for order, f in enumerate(functions):
            curve = devices.asarray(np.stack([x, f(x)]), "cpu")
            axes.plot(*curve, label=f"order {order}" if order else "tanh")
        axes.set(xlabel="x", ylabel="value")
        axes.legend()

    t = np.tanh(x)
    by_hand = 8 * t * (1 - t**2) * (2 - 3 * t**2)
    return {"fourth_derivative_error_against_formula": abs(functions[4](x) - by_hand).max()}


@mg.primitive
def lambert_w(a: Array) -> Array:
    """The w with w·eʷ = a, for a ≥ 0, by Newton's method. The loop is not recorded."""
    w = np.log1p(a)
    for _ in range(20):
        w = w - (w - a * np.exp(-w)) / (1 + w)
    return w


@lambert_w.vjp
def _(g: Array, out: Array, a: Array) -> Array:
    """Differentiating w·eʷ = a gives dw/da = e⁻ʷ / (1 + w), with no loop."""
    return g * np.exp(-out) / (1 + out)


def custom_rule() -> dict[str, Any]:
    """One rule serves every order. The series of W says that W‴(0) = 9."""
    return {
        "custom_rule_passes_gradcheck": mg.gradcheck(lambert_w, devices.asarray([0.5, 3.0])),
        "custom_rule_third_derivative": mg.grad(mg.grad(mg.grad(lambert_w)))(0.0),
        "custom_rule_third_derivative_exact": 9.0,
    }


def graph(out: Folder) -> None:
    """Tensors record what is done to them. Draw the file with `dot -Tpng -O graph.dot`."""
    w = mg.tensor([1.0, 2.0], requires_grad=True)
    b = mg.tensor(0.5, requires_grad=True)
    y = np.sum(np.tanh(w + b) * w)
    out.path("graph.dot").write_text(mg.to_dot(y, {"w": w, "b": b, "y": y}))


def main(args: Flags, out: Folder) -> Metrics:
    metrics = fit(args, out) | higher_orders(out) | custom_rule()
    graph(out)
    return metrics


if __name__ == "__main__":
    parser = flags(
        __doc__,
        paper="MNIST. Nothing here is a published experiment",
    )
    launch(main, parser)

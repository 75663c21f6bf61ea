"""One Adam step of the Ladder network on MNIST's sizes, and of Tagger on Shapes', as published."""

from itertools import pairwise

import numpy as np

from workloads import Step, replayed

LADDER, WEIGHTS = [784, 1000, 500, 250, 250, 250, 10], [1000, 10, 0.1, 0.1, 0.1, 0.1, 0.1]
PIXELS, TAGGER, GROUPS, ITERATIONS, FLIP = 400, [2000, 1000, 500], 4, 3, 0.2
BATCH = 100


def start(sizes, matrices=(), vectors=()):
    """Weights under minigrad's names. No combinator is at 0, so that all of the model matters."""
    rng = np.random.default_rng(0)
    matrices, vectors = dict(matrices), dict(vectors)
    for n, (below, above) in enumerate(pairwise(sizes)):
        matrices[f"network.encoder.{n}.up.weight"] = above, below
        matrices[f"network.decoder.{n}.weight"] = below, above
        vectors[f"network.encoder.{n}.shift"] = above
    vectors[f"network.encoder.{len(sizes) - 2}.gain"] = sizes[-1]
    for n, units in enumerate(sizes):
        vectors |= {f"network.combinators.{n}.{part}": (5, units) for part in ("mean", "weight")}
    weights = {name: rng.normal(0, shape[1] ** -0.5, shape) for name, shape in matrices.items()}
    weights |= {name: rng.normal(0.3, 0.1, shape) for name, shape in vectors.items()}
    return {name: np.asarray(values, np.float32) for name, values in weights.items()}


def training(parameters, optimizer, loss, quiet_loss, to_numpy):
    """The step, and as its fingerprint the loss without noise and every gradient's norm."""

    def run():
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    def fingerprint():
        value = quiet_loss()
        value.backward()
        norms = [np.linalg.norm(to_numpy(parameters[name].grad)) for name in sorted(parameters)]
        return [to_numpy(value.detach()), np.array(norms)]

    return Step(run, fingerprint)


def minigrad_step(model, weights, loss, quiet_loss):
    from minigrad import optim

    model.load_state_dict(weights, strict=False)
    adam = optim.Adam(model.parameters(), lr=4e-4)
    step = training(dict(model.named_parameters()), adam, loss, quiet_loss, lambda t: t.numpy())
    return step._replace(run=replayed(step.run))


class TorchLadder:
    """The encoder and decoder in PyTorch, on its native batch normalisation."""

    def __init__(self, weights, depth, device):
        import torch

        self.torch, self.depth, self.device = torch, depth, "cuda" if device == "gpu" else "cpu"
        self.p = {name: self.tensor(values).requires_grad_() for name, values in weights.items()}

    def tensor(self, values):
        return self.torch.tensor(values, device=self.device)

    def normalize(self, x):
        return self.torch.nn.functional.batch_norm(x, None, None, training=True, eps=1e-10)

    def linear(self, x, name):
        return self.torch.nn.functional.linear(x, self.p[f"{name}.weight"])

    def encode(self, batches, stds):
        """(layers before normalisation, layers z, logits) for each batch. Products are shared."""
        torch, p = self.torch, self.p

        def noisy(zs):
            pairs = zip(zs, stds, strict=True)
            return [torch.add(z, torch.randn_like(z), alpha=s) if s else z for z, s in pairs]

        befores, zs = [batches], [noisy(batches)]
        hs = zs[0]
        for n in range(self.depth):
            h = torch.cat(hs) if len(hs) > 1 else hs[0]
            out = self.linear(h, f"network.encoder.{n}.up")
            befores.append(out.chunk(len(hs)) if len(hs) > 1 else [out])
            zs.append(noisy([self.normalize(a) for a in befores[-1]]))
            hs = [z + p[f"network.encoder.{n}.shift"] for z in zs[-1]]
            top = n == self.depth - 1
            hs = [h * p[f"network.encoder.{n}.gain"] if top else h.relu_() for h in hs]
        return list(zip(zip(*befores, strict=True), zip(*zs, strict=True), hs, strict=True))

    def decode(self, zs, logits):
        torch, denoised, above = self.torch, [], logits.softmax(1)
        for n in range(self.depth, -1, -1):
            u = self.normalize(above)
            mean, weight = (
                torch.addcmul(a[4], a[3], u).addcmul(a[0], torch.addcmul(a[2], a[1], u).sigmoid_())
                for a in (
                    self.p[f"network.combinators.{n}.{k}"].unbind() for k in ("mean", "weight")
                )
            )
            denoised.insert(0, torch.lerp(mean, zs[n], weight))
            above = self.linear(denoised[0], f"network.decoder.{n - 1}") if n else None
        return denoised

    def step(self, loss, quiet_loss):
        adam = self.torch.optim.Adam(self.p.values(), lr=4e-4, fused=True)
        return training(self.p, adam, loss, quiet_loss, lambda t: t.cpu().numpy())


def products(layers):
    """The matrix products of (rows, inputs, outputs, whether the input needs a gradient)."""
    arrays = [
        [np.ones(shape, np.float32) for shape in [(rows, n_in), (n_out, n_in)]] + [back]
        for rows, n_in, n_out, back in layers
    ]

    def run():
        for x, weight, back in arrays:
            g = x @ weight.T
            _ = g.T @ x, g @ weight if back else None

    return Step(run, list)


def ladder(library, device):
    rng = np.random.default_rng(1)
    batch = (
        rng.random((BATCH, 784), np.float32),
        np.arange(BATCH) % 10,
        rng.random((BATCH, 784), np.float32),
    )

    if library == "minigrad":
        import minigrad as mg

        model, batch = mg.models.Ladder("mlp", seed=0), [mg.tensor(array) for array in batch]

        def loss(std=0.3):
            model.input_corruption.std = model.hidden_corruption.std = std
            return model.loss(*batch)

        return minigrad_step(model, start(LADDER), loss, lambda: loss(0.0))

    if library == "pytorch":
        from torch.nn import functional

        net = TorchLadder(start(LADDER), len(LADDER) - 1, device)
        x, labels, unlabelled = map(net.tensor, batch)

        def loss(std=0.3):
            labelled, noisy, clean = net.encode([x, unlabelled, unlabelled], [std, std, 0])
            denoised = net.decode(*noisy[1:])
            cost = functional.cross_entropy(labelled[2], labels)
            cost = cost + WEIGHTS[0] * functional.mse_loss(denoised[0], unlabelled)
            for weight, z, target in zip(WEIGHTS[1:], denoised[1:], clean[0][1:], strict=True):
                variance = (target - target.mean(0)).square().mean(0)  # faster than Tensor.var
                cost = cost + weight * ((z - target).square().mean(0) / (variance + 1e-10)).mean()
            return cost

        return net.step(loss, lambda: loss(0.0))

    if library == "products" and device == "cpu":
        up = [(3 * BATCH, a, b, a != 784) for a, b in pairwise(LADDER)]
        return products(up + [(BATCH, b, a, True) for a, b in pairwise(LADDER)])
    return None


def tagger(library, device):
    rng, bottom = np.random.default_rng(1), TAGGER[0]
    x = (rng.random((BATCH, PIXELS)) < 0.26).astype(np.float32)
    first = np.moveaxis(rng.dirichlet(np.ones(GROUPS), x.shape), 2, 0).astype(np.float32, order="C")
    matrices = {"read.weight": (bottom, 4 * PIXELS)}
    matrices |= dict.fromkeys(["write_z.weight", "write_mask.weight"], (PIXELS, bottom))
    vectors = {"read_bias": bottom, "z_gain": PIXELS, "z_bias": PIXELS, "mask_gain": ()}

    if library == "minigrad":
        import minigrad as mg

        model = mg.models.Tagger([PIXELS, *TAGGER], norm="batch", foreground=False, seed=0)
        x = mg.tensor(x)

        def quiet_loss():
            steps = model.iterate(x, mg.tensor(first), ITERATIONS)
            return sum(model.mixture.cost(x, s.means, s.masks) for s in steps) / ITERATIONS

        return minigrad_step(
            model, start(TAGGER, matrices, vectors), lambda: model.loss(x), quiet_loss
        )

    if library == "pytorch":
        import torch

        net = TorchLadder(start(TAGGER, matrices, vectors), len(TAGGER) - 1, device)
        x, first, p = net.tensor(x), net.tensor(first), net.p

        def cost(noisy, masks):
            means, slope, total = torch.full_like(masks, 0.5), (2 * noisy - 1) * (1 - 2 * FLIP), 0
            for _ in range(ITERATIONS):
                likelihoods = torch.addcmul((1 - slope) / 2, means, slope)
                delta_z = masks * (slope / (masks * likelihoods).sum(0))
                shares = likelihoods * (2 / likelihoods.sum(0)) - 2 / GROUPS
                inputs = torch.cat([means - 0.5, delta_z, masks - 1 / GROUPS, shares], 2)
                h = (
                    net.normalize(net.linear(inputs.flatten(0, 1), "read")) + p["read_bias"]
                ).relu_()
                down = net.decode(*net.encode([h], [0])[0][1:])[0]
                z = torch.addcmul(
                    p["z_bias"], net.normalize(net.linear(down, "write_z")), p["z_gain"]
                )
                scores = net.normalize(net.linear(down, "write_mask")) * p["mask_gain"]
                z, masks = z.view_as(masks), scores.view_as(masks).softmax(0)
                means = z.sigmoid()
                on = (masks * means).sum(0) * (1 - 2e-4) + 1e-4
                total = total + torch.nn.functional.binary_cross_entropy(on, x)
            return total / ITERATIONS

        def loss():
            noisy = torch.where(torch.rand_like(x) < FLIP, 1 - x, x)
            return cost(noisy, torch.randn_like(first).softmax(0))

        return net.step(loss, lambda: cost(x, first))

    if library == "products" and device == "cpu":
        maps = [*pairwise(TAGGER), *pairwise(TAGGER[::-1]), (bottom, PIXELS), (bottom, PIXELS)]
        rows = GROUPS * BATCH
        reads = [(rows, 4 * PIXELS, bottom, n > 0) for n in range(ITERATIONS)]
        return products(reads + [(rows, a, b, True) for a, b in maps] * ITERATIONS)
    return None


WORKLOADS = {"ladder": ladder, "tagger": tagger}

"""The periodic part of a series, such as a yearly season, found by harmonic regression.

This is not in Berglund (2017). A small network does not learn to carry a wave's phase through a
long gap, but the known values determine that phase. So each channel is modelled as a sum of
sinusoids, or *waves*, and a residual:

    x_t = Σ_k (a_k cos 2π f_k t + b_k sin 2π f_k t) + residual_t.

The network models the residual. To fit the waves, the residual is taken to be a first-order
autoregressive process, AR(1). The frequencies f come from the training data. A sequence may begin
at any phase, so a and b are estimated from each sequence's own known values.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import DTypeLike

import minigrad as mg
from minigrad import nn
from minigrad.arrays import HostArray, devices

MOST_WAVES = 8  # in one channel, harmonics included
FEWEST_CYCLES = 2.5  # a slower wave cannot be told from a trend
NEIGHBOURS = 20  # the frequencies on each side of a peak that give the level of the noise
PROMINENCE = 30  # least peak power / their median. Noise reaches it in under 1 series of 100


class Season(nn.Module):
    """The waves of each channel. There are none until `measure` finds some. It runs on the host."""

    def __init__(self, size: int, device: str | None, dtype: DTypeLike):
        self.frequencies = mg.zeros((size, MOST_WAVES), dtype, device)  # 0 marks an unused slot
        self.coefficients = mg.zeros((size, MOST_WAVES, 2), dtype, device)  # the training a and b
        self.rest = mg.zeros((size, 3), dtype, device)  # the residual's `_ar1` parameters

    def measure(self, series: HostArray) -> None:
        """Find the waves of a series (T, channels), in which NaN marks a missing value."""
        found = zip(*map(_find_waves, series.astype(np.float64).T), strict=True)
        buffers = self.frequencies, self.coefficients, self.rest
        for buffer, values in zip(buffers, found, strict=True):
            buffer.edit()[...] = devices.asarray(np.array(values), buffer.device, buffer.dtype)

    @property
    def measured(self) -> bool:
        """Whether `measure` has had a series to search, with or without finding waves."""
        return bool(self.rest.numpy().any())

    def estimate(self, series: HostArray) -> HostArray:
        """The sum of the waves at every step of a series (T, channels), given its known values."""
        frequencies, rests = (x.numpy().astype(np.float64) for x in (self.frequencies, self.rest))
        amplitudes = np.linalg.norm(self.coefficients.numpy().astype(np.float64), axis=-1)
        season = np.zeros(series.shape)
        for c in np.flatnonzero(frequencies.any(axis=1)):
            used = frequencies[c] > 0
            x = series[:, c].astype(np.float64)
            season[:, c] = _follow_waves(x, frequencies[c, used], amplitudes[c, used], rests[c])
        return season

    def sample(self, n: int, length: int) -> HostArray:
        """`n` copies of the training waves, (n, length, channels), each from a random phase."""
        frequencies = self.frequencies.numpy()
        period = 1 / frequencies.min(where=frequencies > 0, initial=1)
        times = period * mg.random.current().uniform((n, 1), "float64", "cpu") + np.arange(length)
        waves = zip(frequencies, self.coefficients.numpy(), strict=True)
        return np.stack([_basis(times, f) @ ab.ravel() for f, ab in waves], axis=-1)


def _find_waves(x: HostArray) -> tuple[HostArray, HostArray, HostArray]:
    """Find the waves of one channel x (T,) greedily, each in the residual of those before it.

    Return the frequencies (MOST_WAVES,), the coefficients a and b (MOST_WAVES, 2), and the `_ar1`
    parameters of the final residual.
    """
    frequencies, coefficients = np.zeros(MOST_WAVES), np.zeros((MOST_WAVES, 2))
    t = np.flatnonzero(~np.isnan(x))
    if len(t) < 4 * NEIGHBOURS or np.ptp(x[t]) == 0:
        return frequencies, coefficients, np.zeros(3)
    residual = x = x[t]
    least = 1e-3 * x.std()  # a floor on the residual's std: exact waves leave only rounding
    for count in range(1, MOST_WAVES + 1):
        process = _ar1(t, residual, least)
        frequency = _peak(t, _innovations(t, residual - process[0], process)[:, 0])
        if frequency is None or residual.std() < least:
            break
        frequencies[count - 1] = frequency
        basis = _basis(t, frequencies[:count])
        columns = _innovations(t, np.c_[basis, np.ones(len(t)), x - process[0]], process)
        weights = np.linalg.lstsq(columns[:, :-1], columns[:, -1], rcond=1e-4)[0][:-1]
        coefficients[:count], residual = weights.reshape(count, 2), x - basis @ weights
    return frequencies, coefficients, _ar1(t, residual, least)


def _peak(t: HostArray, values: HostArray) -> float | None:
    """The frequency (cycles per step) of the periodogram's highest prominent peak, or None.

    The series has these `values` at the times `t`, and counts as its mean in between.
    """
    span, finer = t[-1] - t[0] + 1, 16  # zero padding makes the frequency grid finer
    spread = np.zeros(span)
    spread[t - t[0]] = values - values.mean()
    power = np.abs(np.fft.rfft(spread, finer * span)) ** 2
    around = sliding_window_view(np.pad(power[::finer], NEIGHBOURS, "reflect"), 2 * NEIGHBOURS + 1)
    noise = np.repeat(np.median(around, axis=1), finer)[: len(power)]
    before, after = np.roll(power, 1), np.r_[power[1:], power[-2]]
    is_peak = (power > before) & (power >= after) & (power > PROMINENCE * noise)
    is_peak[: int(FEWEST_CYCLES * finer)] = False
    if not is_peak.any():
        return None
    k = np.argmax(power * is_peak)
    # Refine the peak to the vertex of the parabola through it and its two neighbours.
    vertex = (after[k] - before[k]) / (2 * (2 * power[k] - before[k] - after[k]))
    return float((k + vertex) / (finer * span))


def _follow_waves(
    x: HostArray, frequencies: HostArray, amplitudes: HostArray, process: HostArray
) -> HostArray:
    """The posterior mean (T,) of the waves in a channel x, whose residual is the AR(1) `process`.

    The prior of a and b is N(0, amplitude² / 2). They may drift, so they are fitted in overlapping
    blocks of at least 16 cycles, which are blended with triangular weights.
    """
    half = max(round(8 / frequencies.min()), 512)
    prior_std, season = np.repeat(amplitudes, 2) / np.sqrt(2), np.zeros(len(x))
    for middle in range(0, len(x) + half, half):
        start = max(min(middle - half, len(x) - 2 * half), 0)  # keep the block inside the series
        t = np.arange(start, min(start + 2 * half, len(x)))
        basis, known = _basis(t, frequencies) * prior_std, ~np.isnan(x[t])
        columns = _innovations(t[known], np.c_[basis, x[t] - process[0]][known], process)
        rows = np.r_[columns, np.eye(len(prior_std), len(prior_std) + 1)]  # the prior as extra rows
        weights = np.linalg.lstsq(rows[:, :-1], rows[:, -1])[0]
        season[t] += np.maximum(1 - abs(t - middle) / half, 0) * (basis @ weights)
    return season


def _basis(t: HostArray, frequencies: HostArray) -> HostArray:
    """cos 2π f t and sin 2π f t for each f in turn, along a new last axis."""
    angles = 2 * np.pi * t[..., None] * frequencies
    return np.stack([np.cos(angles), np.sin(angles)], axis=-1).reshape(
        *t.shape, 2 * len(frequencies)
    )


def _ar1(t: HostArray, x: HostArray, least_std: float) -> HostArray:
    """Fit an AR(1) process to values x at times t: its mean, standard deviation and lag-1 ρ."""
    std = max(x.std(), least_std)
    correlation = 1 - np.mean((np.diff(x) / std) ** 2 / np.diff(t)) / 2
    return np.array([x.mean(), std, np.clip(correlation, 0, 1 - 1e-6)])


def _innovations(t: HostArray, x: HostArray, process: HostArray) -> HostArray:
    """Whiten the rows of x, observed at times t, under an AR(1) `process` with mean 0.

    From each row subtract its prediction from the row before, and divide by that prediction's
    standard error. The results are independent with variance 1, so ordinary least squares on them
    is generalised least squares on x, which weighs holes and trends correctly.
    """
    _, std, correlation = process
    columns = np.c_[x]
    c = correlation ** np.diff(t, prepend=-np.inf)[:, None]  # the first row has none before it
    innovations: HostArray = (columns - c * np.roll(columns, 1, axis=0)) / (std * np.sqrt(1 - c**2))
    return innovations

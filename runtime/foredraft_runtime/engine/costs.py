"""How long a forward pass takes on this machine, by the number of rows in it."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

_KNOTS = np.array([1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 128, 256, 1024, 65536], dtype=np.float64)
_LOG_KNOTS = np.log(_KNOTS)

# Standard deviations, all of the logarithm of a time.
_NOISE = 0.10  # of one measurement
_DRIFT = 0.03  # of the machine's overall speed, from one pass to the next
_BEND = 0.25  # of the curve from its first guess, over a factor of e in rows
_BEND_DRIFT = 0.01

# Covariance of a random walk along the curve: neighbouring knots move together.
_WALK = np.minimum.outer(_LOG_KNOTS, _LOG_KNOTS)


class CostCurve:
    """A Kalman filter over the log-time at each knot.

    A busy neighbour or a growing context slows passes of every size alike. The filter tells that common
    drift from the curve's shape, so a size that was last tried at a bad moment is not shunned for ever.
    """

    def __init__(self) -> None:
        # The first guess is a roofline: flat while reading the weights, then linear in rows.
        self._mean = np.log(1 + (_KNOTS / 18) ** 3) / 3 + np.log1p(np.minimum(_KNOTS, 16) / 100)
        self._covariance = 0.1 + _BEND**2 * _WALK
        self.num_samples = 0

    def record(self, num_rows: int, seconds: float) -> None:
        position = float(np.interp(math.log(num_rows), _LOG_KNOTS, np.arange(len(_KNOTS))))
        weights = np.maximum(0, 1 - np.abs(np.arange(len(_KNOTS)) - position))
        error = math.log(max(seconds, 1e-7)) - float(weights @ self._mean)
        self.num_samples += 1
        if self.num_samples == 1:
            self._mean += error
            error = 0.0
        self._covariance += _DRIFT**2 + _BEND_DRIFT**2 * _WALK
        spread = self._covariance @ weights
        variance = float(weights @ spread) + _NOISE**2
        # A stall says little about the next pass, so a large surprise counts as a moderate one.
        bound = 2 * math.sqrt(variance)
        self._mean += spread * (min(max(error, -2 * bound), bound) / variance)
        self._covariance -= np.outer(spread, spread) / variance

    def seconds(self, num_rows: ArrayLike) -> NDArray[np.float64]:
        """Expected times. Each further row costs something, whatever the noise has suggested."""
        times = np.exp(self._mean)
        least = times[0] * _KNOTS / 2000
        times = np.maximum.accumulate(times - least) + least
        return np.asarray(np.interp(np.asarray(num_rows, dtype=np.float64), _KNOTS, times))

    def rows_within(self, seconds: float) -> int:
        """The most rows that a pass of this length holds; 0 before any measurement."""
        return int(np.interp(seconds, self.seconds(_KNOTS), _KNOTS)) if self.num_samples else 0

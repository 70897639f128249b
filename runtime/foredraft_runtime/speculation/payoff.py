"""Tracks whether an optional kind of drafting work is worth its time."""

from __future__ import annotations

# The share of all time that probes may take while the work does not pay.
_PROBE_SHARE = 0.01
_DECAY = 0.97


class Payoff:
    """Recent tokens gained for each unit of work, and a savings account that pays for probes."""

    def __init__(self, initial: float, weight: float) -> None:
        self._gained = initial * weight
        self._units = weight
        self._saved_seconds = 0.0

    @property
    def gain_per_unit(self) -> float:
        return max(self._gained / self._units, 0.0)

    def record(self, gained: float, units: float) -> None:
        self._gained = self._gained * _DECAY + gained
        self._units = max(self._units * _DECAY + units, 1e-3)

    def save(self, elapsed_seconds: float) -> None:
        self._saved_seconds += elapsed_seconds * _PROBE_SHARE

    def can_probe(self, seconds: float) -> bool:
        return self._saved_seconds >= seconds

    def spend(self) -> None:
        """The work has just been done, as a probe or on its merits."""
        self._saved_seconds = 0.0

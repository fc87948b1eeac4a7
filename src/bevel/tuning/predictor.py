"""The cost model, corrected by what has been measured.

A candidate's log time over the default's is taken to be linear in the log of its cost, and in the
value of each field of its schedule. One fit over all workloads finds what holds on this device,
such as how far the costs can be trusted. A fit for each workload starts from that.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from bevel.compiler.backends.common.workloads import Workload
from bevel.support.types import Array

# Standard deviations, of logarithms.
_NOISE = 0.04
_SLOPE = 0.5
_SHARED_EFFECT = 0.05
_OWN_EFFECT = 0.04
_WORST_COUNTED = math.log(2)  # How much slower than that matters to no one.

Times = Mapping[str, Sequence[float]]  # Relative ones, by the candidate's name.


class Predictor:
    def __init__(self, workloads: Mapping[str, Workload], seed: int) -> None:
        self._random = np.random.default_rng(seed)
        described = {key: _describe(workload) for key, workload in workloads.items()}
        names = {name for offers in described.values() for one in offers.values() for name in one}
        columns = ["cost", *sorted(names - {"cost"})]
        self._features = {
            key: {
                name: np.array([one.get(column, 0.0) for column in columns])
                for name, one in offers.items()
            }
            for key, offers in described.items()
        }
        self._trusting = np.array([1.0] + [0.0] * (len(columns) - 1))

    def predict(self, seen: Mapping[str, Times], *, explores: bool) -> dict[str, dict[str, float]]:
        """Each candidate's relative time. To explore, it is drawn from all that is plausible."""
        data = {key: self._data(key, seen.get(key, {})) for key in self._features}
        inputs, outputs = (np.concatenate(side) for side in zip(*data.values(), strict=True))
        shared = self._fit(self._trusting, _SHARED_EFFECT, inputs, outputs, explores)
        predictions = {}
        for key, offers in self._features.items():
            weights = self._fit(shared, _OWN_EFFECT, *data[key], explores)
            predictions[key] = {
                name: math.exp(min(one @ weights, 10)) for name, one in offers.items()
            }
        return predictions

    def _data(self, key: str, times: Times) -> tuple[Array, Array]:
        seen = [(name, relative) for name, each in times.items() for relative in each]
        inputs = np.array([self._features[key][name] for name, _ in seen]).reshape(
            -1, self._trusting.size
        )
        return inputs, np.minimum(np.log([relative for _, relative in seen]), _WORST_COUNTED)

    def _fit(
        self, prior: Array, spread: float, inputs: Array, outputs: Array, explores: bool
    ) -> Array:
        """Bayesian linear regression: its mean, or one draw."""
        spreads = np.where(self._trusting, _SLOPE * spread / _SHARED_EFFECT, spread)
        precision = np.diag(spreads**-2.0) + inputs.T @ inputs / _NOISE**2
        weights: Array = prior + np.linalg.solve(
            precision, inputs.T @ (outputs - inputs @ prior) / _NOISE**2
        )
        if explores:
            noise = self._random.standard_normal(prior.size)
            weights = weights + np.linalg.solve(np.linalg.cholesky(precision).T, noise)
        return weights


def _describe(workload: Workload) -> dict[str, dict[str, float]]:
    """How each candidate differs from the default."""
    default, described = workload.default, {}
    usual, usual_cost = _traits(default.fields), max(default.cost(), 1e-9)
    for name, offer in workload.offers.items():
        traits = _traits(offer.fields)
        described[name] = dict.fromkeys(traits - usual, 1.0) | dict.fromkeys(usual - traits, -1.0)
        described[name]["cost"] = math.log(max(offer.cost(), 1e-9) / usual_cost)
    return described


def _traits(fields: Mapping[str, object]) -> set[str]:
    return {f"{fields['kind']} {name} {value}" for name, value in fields.items()}

"""The airspace as a Gymnasium environment. Importing this module registers it as `fedsim/Airspace-v0`."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from fedsim.clients.optimization.sarl.airspace import Airspace, Outcome
from fedsim.clients.optimization.sarl.observation import NEIGHBOUR_SIZE, NEIGHBOURS, OWN_SIZE, Observation
from fedsim.clients.optimization.sarl.rules import PAPER, Rules
from fedsim.clients.optimization.sarl.shield import Shielding
from fedsim.clients.optimization.sarl.traffic import Flights, ring
from fedsim.toolkit.options import import_optional

if TYPE_CHECKING:
    import gymnasium
else:
    gymnasium = import_optional("gymnasium", "the airspace environment", extra="gym")

Arrays = dict[str, np.ndarray]


class AirspaceEnv(gymnasium.Env[Arrays, np.ndarray]):
    """One controller for all aircraft. Observations and actions have a row for each; those `flying` count.

    `traffic` is some flights, or draws them from a generator; the default is a ring of `aircraft`. The reward is
    the sum over aircraft, and `info` has each one's `rewards`, `outcomes` and `overruled`.
    """

    def __init__(
        self,
        aircraft: int = 4,
        shield: Shielding = "none",
        traffic: Flights | Callable[[np.random.Generator], Flights] | None = None,
    ) -> None:
        self.shield = shield
        self.traffic = partial(ring, aircraft=aircraft) if traffic is None else traffic
        self.sky = Airspace(self._draw(np.random.default_rng(0)), shield)
        count, spaces = self.sky.width, gymnasium.spaces
        self.outcomes = np.zeros(count, np.int64)
        self.action_space = spaces.Box(-1, 1, (count, 3))
        largest = float(np.finfo(np.float32).max)
        self.observation_space: Any = spaces.Dict(
            own=spaces.Box(-largest, largest, (count, OWN_SIZE)),
            neighbours=spaces.Box(-largest, largest, (count, NEIGHBOURS, NEIGHBOUR_SIZE)),
            mask=spaces.MultiBinary((count, NEIGHBOURS)),
            flying=spaces.MultiBinary(count),
        )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Arrays, dict[str, Any]]:
        super().reset(seed=seed)
        self.sky = Airspace(self._draw(self.np_random), self.shield)
        if self.sky.width != len(self.outcomes):
            raise ValueError(f"the traffic must always have {len(self.outcomes)} aircraft, not {self.sky.width}")
        self.outcomes[:] = Outcome.OPEN
        return self._observed(self.sky.flying, self.sky.seen), {}

    def step(self, action: np.ndarray) -> tuple[Arrays, float, bool, bool, dict[str, Any]]:
        if self.sky.is_over:
            raise gymnasium.error.ResetNeeded("every flight has ended; call reset")
        if np.shape(action) != self.action_space.shape:
            raise ValueError(f"an action has shape {self.action_space.shape}, not {np.shape(action)}")
        step = self.sky.step(np.asarray(action)[self.sky.flying])
        self.outcomes[step.aircraft] = step.outcome
        info = {"rewards": self._spread(step.aircraft, step.reward), "outcomes": self.outcomes.copy()}
        info["overruled"] = self._spread(step.aircraft, step.overruled)
        is_cut = self.sky.is_over and bool((step.outcome == Outcome.UNFINISHED).any())
        seen = (
            self._observed(step.aircraft, step.seen)
            if self.sky.is_over
            else self._observed(self.sky.flying, self.sky.seen)
        )
        return seen, float(step.reward.sum()), self.sky.is_over and not is_cut, is_cut, info

    def _draw(self, rng: np.random.Generator) -> Flights:
        flights = self.traffic(rng) if callable(self.traffic) else self.traffic
        return flights[rng.integers(len(flights), size=1)]

    def _spread(self, aircraft: np.ndarray, values: np.ndarray) -> np.ndarray:
        rows = np.zeros((len(self.outcomes), *values.shape[1:]), values.dtype)
        rows[aircraft] = values
        return rows

    def _observed(self, aircraft: np.ndarray, seen: Observation) -> Arrays:
        own, neighbours, mask = (self._spread(aircraft, part) for part in seen)
        flying = self.sky.in_air.astype(np.int8)
        return {"own": own, "neighbours": neighbours, "mask": mask.astype(np.int8), "flying": flying}


def as_observation(arrays: Arrays, rules: Rules = PAPER) -> Observation:
    """Convert an observation of the Gymnasium environment `fedsim/Airspace-v0` for a policy or the shield.

    Args:
        arrays: The observation that `reset` or `step` returned.
        rules: The rules of the environment's traffic.
    """
    return Observation(arrays["own"], arrays["neighbours"], arrays["mask"].astype(bool), rules)


gymnasium.register("fedsim/Airspace-v0", f"{__name__}:AirspaceEnv")

"""A site's privacy budget. It counts every run and study from the kit, or a server could pass it by starting anew."""

import json
from pathlib import Path

from fedsim.deployment.limits import LEDGER, MOST_NOISE, Cost, Limits
from fedsim.scenario.schema import Settings
from fedsim.transforms.example_level import releases_of
from fedsim.transforms.privacy.accounting import Accountant, Ledger, Releases


def cost_of(settings: Settings, rows: int, ordered_noise: float = 0.0) -> Cost:
    """`settings` are resolved. The server may ask for more noise than they have, and never for less."""
    assert settings.privacy and settings.privacy.noise is not None
    rate, steps = releases_of(settings.train, rows)
    noise = max(settings.privacy.noise, min(ordered_noise, MOST_NOISE))
    return Cost(noise=noise, rate=rate, steps=steps, accountant=settings.privacy.accountant)


class Budget:
    def __init__(self, runs: Path, limits: Limits) -> None:
        self._path, self._limits = runs / LEDGER, limits

    def epsilon(self, cost: Cost | None = None, rounds: int = 0) -> float:
        """At the site's own delta: what it has spent, with so many further rounds."""
        counts = Ledger(self._path).rounds if self._path.exists() else {}
        counts = {**counts, cost.name: counts.get(cost.name, 0) + rounds} if cost else counts
        kinds = [(*json.loads(name), count) for name, count in counts.items() if count]
        accountant = Accountant(self._limits.delta, cost.accountant if cost else "prv")
        return accountant.composed([(Releases(rate, steps * count), noise) for noise, rate, steps, count in kinds])

    def allows(self, cost: Cost, rounds: int) -> bool:
        """The quick Rényi bound settles most rounds."""
        most, bounds = self._limits.max_epsilon, (cost.model_copy(update={"accountant": "rdp"}), cost)
        return most is None or any(self.epsilon(each, rounds) <= most for each in bounds)

    def charge(self, cost: Cost) -> bool:
        """Record one more round, unless it would pass the ceiling. Without a ceiling it counts towards a later one."""
        if is_allowed := self.allows(cost, 1):
            Ledger(self._path).charge([cost.name])
        return is_allowed

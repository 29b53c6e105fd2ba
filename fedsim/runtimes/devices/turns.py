"""How often each client was asked, and how often its reply counted."""

from typing import Any

import numpy as np

from fedsim.runtimes.devices.availability import Numbers

_ROUNDS_APART = 64


class Turns:
    """Totals and a log of the latest rounds. No array is ever changed, so a round's state needs no copy of them."""

    def __init__(self, clients: int, stored: dict[str, Any]) -> None:
        self._counts: Numbers = stored["counts"] if stored else np.zeros((clients, 2), np.int64)
        self._log: list[tuple[Numbers, Numbers]] = list(stored.get("turns", ()))
        self._asked: list[int] = []

    def ask(self, number: int) -> None:
        self._asked.append(number)

    def close(self, counted: list[int]) -> None:
        """End a round."""
        self._log.append((np.array(self._asked, np.int64), np.array(counted, np.int64)))
        self._asked = []
        if len(self._log) >= _ROUNDS_APART:
            self._counts, self._log = self.totals(), []

    def totals(self) -> Numbers:
        counts = self._counts.copy()
        for numbers in self._log:
            for column in (0, 1):
                np.add.at(counts[:, column], numbers[column], 1)
        return counts

    def state(self) -> dict[str, Any]:
        return {"counts": self._counts, "turns": list(self._log)}

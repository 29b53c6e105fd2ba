"""Example-level differential privacy, as the server keeps its books. The sites run DP-SGD."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fedsim.addons.addon import with_orders
from fedsim.addons.budget import Accounted, Mechanism
from fedsim.base.strategy import Strategy
from fedsim.exchange.messages import Exchange
from fedsim.exchange.round import Round, as_figure
from fedsim.exchange.tally import Tally
from fedsim.exchange.updates import Updates
from fedsim.exhibits import Cell
from fedsim.parts import Weights
from fedsim.privacy.accounting import Releases
from fedsim.runtimes.sites import Dispatch
from fedsim.scenario.schema import TrainSettings
from fedsim.training.batches import count_steps
from fedsim.training.private import sampling_rate

DP_SGD = "dp-sgd"
"""In a site's orders: the noise, the rate and the steps that the server has charged it for."""
SPENT = "its privacy budget is spent"


def releases_of(train: TrainSettings, rows: int, rounds: int = 1) -> Releases:
    return Releases(sampling_rate(train, rows), rounds * count_steps(rows, train))


class ExampleLevel(Accounted):
    """A client is charged when it is asked, whether or not a reply comes. With no budget left, it sits out."""

    def __init__(
        self, base: Strategy, mechanism: Mechanism, train: TrainSettings, rows: dict[str, int], least: int, unit: str
    ) -> None:
        """`least` is the smallest cohort worth asking, and `unit` says what a row is."""
        super().__init__(base, mechanism)
        self._train, self._rows, self._least, self._unit = train, rows, least, unit

    def spent(self) -> float:
        return self.mechanism.epsilon(map(self._releases, self._ledger.rounds))

    def select(self, round: Round) -> Sequence[str]:
        drawn = super().select(round)
        cohort = list(filter(self._has_budget, drawn))
        self._close(round)
        return cohort if len(cohort) >= min(self._least, len(drawn)) else []

    def carry(self, exchange: Exchange, dispatch: Dispatch) -> Iterator[Tally]:
        asked = {client: parts for client, parts in exchange.instructions.items() if self._has_budget(client)}
        self._ledger.charge(asked.keys())
        self._close(exchange.round)
        yield Tally(dropped={client: SPENT for client in exchange.instructions if client not in asked})
        yield from dispatch(with_orders(replace(exchange, instructions=asked), self._orders))

    def aggregate(self, updates: Updates) -> Weights | None:
        return super().aggregate(updates.withholding("privacy.level", "losses"))

    def describe(self, round: Round, client: str) -> dict[str, Cell]:
        return super().describe(round, client) | {
            "epsilon": as_figure(self.mechanism.epsilon([self._releases(client)]))
        }

    def facts(self) -> dict[str, str]:
        return {"privacy": f"each row, by DP-SGD at clip {self.mechanism.clip:g} and noise {self.mechanism.noise:g}"}

    def _promise(self, round: Round) -> Iterator[str]:
        yield (
            f"Privacy: all that the clients sent in training, and so every model, has example-level differential "
            f"privacy, with at most {self._figures(self.spent())}, against adding or removing one training row at one "
            f"client. clients.csv has each client's own epsilon. Each row's gradient was clipped to "
            f"{self.mechanism.clip:g}, and each step got noise of {self.mechanism.noise:g} times that. {self._unit}"
        )
        yield (
            "It trusts neither the server nor the other clients with a row: each site adds its own noise. A site's "
            "number of rows is taken to be public. Test and validation rows are not protected."
        )

    def _orders(self, client: str) -> dict[str, list[float]]:
        return {DP_SGD: [self.mechanism.noise, *releases_of(self._train, self._rows[client])]}

    def _releases(self, client: str, more: int = 0) -> Releases:
        return releases_of(self._train, self._rows[client], self._ledger.rounds[client] + more)

    def _has_budget(self, client: str) -> bool:
        return self.mechanism.affords(self._releases(client, more=1))

    def _close(self, round: Round) -> None:
        round.record(epsilon=self.spent())
        if not self._can_go_on():
            round.stop()

    def _can_go_on(self) -> bool:
        able = filter(self._has_budget, self._rows)
        return all(next(able, None) is not None for _ in range(self._least))

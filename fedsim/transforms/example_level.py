"""Example-level differential privacy. The sites run DP-SGD, and the server accounts for their spending."""

from collections.abc import Iterator
from dataclasses import replace

from fedsim.common.errors import RunError
from fedsim.common.exhibits import Cell
from fedsim.common.parts import Parts
from fedsim.common.randomness import SecretSeed
from fedsim.core.replies import PartialAggregate, Reply
from fedsim.core.round import Op, Request, Round, Send, Updates, as_metric
from fedsim.core.spec import MethodSpec
from fedsim.scenario.train import TrainSettings
from fedsim.training.dp_sgd import SealedData, WithoutTrainingRows, sampling_rate
from fedsim.training.minibatches import count_steps
from fedsim.transforms.budget import Accounted, Mechanism
from fedsim.transforms.privacy.accounting import Ledger, Releases
from fedsim.transforms.soundness import require_known
from fedsim.transforms.transform import OTHER_SCENARIO, ClientContext

DP_SGD = "dp-sgd"
"""In a site's orders: the noise, the rate and the steps that the server has charged it for."""
SPENT = "its privacy budget is spent"


def releases_of(train: TrainSettings, rows: int, rounds: int = 1) -> Releases:
    return Releases(sampling_rate(train, rows), rounds * count_steps(rows, train))


class ExampleLevel(Accounted):
    """A client is charged when it is asked, whether or not a reply comes. With no budget left, it sits out."""

    name = DP_SGD
    ops = tuple(Op)
    site_ledger: Ledger | None = None
    """Where a real site records its own spending in one run, to keep to the budget whatever the server says."""

    def __init__(self, mechanism: Mechanism, train: TrainSettings, rows: dict[str, int], least: int, unit: str) -> None:
        """`least` is the smallest cohort worth asking, and `unit` says what a row is."""
        super().__init__(mechanism)
        self._train, self._rows, self._least, self._unit = train, rows, least, unit

    def check(self, spec: MethodSpec) -> None:
        require_known(spec, "example")

    def spent(self) -> float:
        return self.mechanism.epsilon(map(self._releases, self._ledger.rounds))

    def select(self, round: Round, cohort: list[str]) -> list[str]:
        able = list(filter(self._has_budget, cohort))
        self._close(round)
        return able if len(able) >= min(self._least, len(cohort)) else []

    def around(self, request: Request, send: Send) -> Iterator[PartialAggregate]:
        if request.op is not Op.TRAIN:
            raise RunError(f"round {request.round.number}: DP-SGD covers only training, and no {request.op}.")
        asked = {client: parts for client, parts in request.instructions.items() if self._has_budget(client)}
        self._ledger.charge(asked.keys())
        self._close(request.round)
        yield PartialAggregate(dropped={client: SPENT for client in request.instructions if client not in asked})
        yield from send(replace(request, instructions=asked).with_orders(self.name, self._orders))

    def before_client(self, context: ClientContext) -> None:
        """Seal the rows for DP-SGD. The site follows its own scenario, and the server can only raise the noise."""
        if context.op.kind != "train":
            context.data = WithoutTrainingRows(context.data)
            return
        if context.orders is None:
            raise PermissionError(OTHER_SCENARIO)
        (noise, *charged), rows = context.orders, context.data.train_rows
        if charged != list(releases := releases_of(self._train, rows)):
            raise PermissionError("the server counts other rows or steps than this site has, so epsilon would be wrong")
        mechanism = replace(self.mechanism, noise=max(self.mechanism.noise, noise))
        if ledger := self.site_ledger:
            # Its names are the noises used. Counting every round at the least of them is safe.
            least = replace(mechanism, noise=min([mechanism.noise, *map(float, ledger.rounds)]))
            if not least.affords(releases_of(self._train, rows, ledger.rounds.total() + 1)):
                raise PermissionError(SPENT)
            ledger.charge([repr(mechanism.noise)])
        context.data = SealedData(context.data, mechanism.clip, mechanism.noise, releases.steps, mechanism.source)
        if isinstance(mechanism.seed, SecretSeed):
            context.seed = mechanism.seed

    def on_client(self, reply: Reply, context: ClientContext, state: Parts) -> Reply:
        return replace(reply, loss=None)  # it would tell of the rows that were drawn

    def on_server(self, updates: Updates) -> Updates:
        return updates.withholding("privacy.level", "losses")

    def describe(self, round: Round, client: str) -> dict[str, Cell]:
        return {"epsilon": as_metric(self.mechanism.epsilon([self._releases(client)]))}

    def facts(self) -> dict[str, str]:
        return {"privacy": f"each row, by DP-SGD at clip {self.mechanism.clip:g} and noise {self.mechanism.noise:g}"}

    def _promise(self, round: Round) -> Iterator[str]:
        yield (
            f"Privacy: all that the clients sent in training, and so every model, has example-level differential "
            f"privacy, with at most {self._guarantee(self.spent())}, against adding or removing one training row at "
            f"one client. clients.csv has each client's own epsilon. Each row's gradient was clipped to "
            f"{self.mechanism.clip:g}, and each step got noise of {self.mechanism.noise:g} times that. {self._unit}"
        )
        yield (
            "It trusts neither the server nor the other clients with a row: each site adds its own noise. A site's "
            "number of rows is taken to be public. Test and validation rows are not protected."
        )

    def _orders(self, client: str) -> list[float]:
        return [self.mechanism.noise, *releases_of(self._train, self._rows[client])]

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

"""A strategy that adds to another."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from fedsim.common.exhibits import Cell, Exhibit
from fedsim.common.parts import Parts, Weights
from fedsim.common.registry import KINDS
from fedsim.core.client import Client
from fedsim.core.replies import Part
from fedsim.core.round import Ask, Round, Updates
from fedsim.core.strategy import NewRows, Strategy
from fedsim.data.federated import ClientData
from fedsim.scenario.options import Nested

_OF_BASE = "base/"
_COPIED = (
    *("client", "personalised", "has_global_model", "pools_rows", "reads", "reads_each_later", "uses_topology"),
    *("buffer", "sends_slices", "has_server_step"),
)
_REBUILT = (*_COPIED, "base", "outputs", "queries")


class Wrapper(Strategy):
    """Leaves every hook to `base`, whose own client does the training. A subclass extends hooks through `super()`.

    Work that it adds at the sites goes in `queries`, so training takes the path and the sums that it would alone.
    """

    def __init__(
        self,
        base: Annotated[
            Strategy,
            Nested("strategy", KINDS["strategy"].default),
            Field(description="The strategy that trains the model."),
        ],
    ) -> None:
        self.base = base
        for flag in _COPIED:
            own, inherited = getattr(type(self), flag), getattr(base, flag)
            if flag == "reads_each_later":  # it may speak of the wrapper's own queries
                inherited = own or inherited
            elif own not in (getattr(Wrapper, flag), inherited):
                raise TypeError(f"it has `{flag} = {own!r}`, but a wrapper takes that from its base. Set it there")
            setattr(self, flag, inherited)
        shared = {*base.outputs} & {*self.outputs} or {
            topic for topic, answer in base.queries.items() if self.queries.get(topic, answer) is not answer
        }
        if shared:
            raise ValueError(f"it and its base both have {min(shared)!r}. Choose another base")
        self.outputs = (*base.outputs, *self.outputs)
        self.queries = {**base.queries, **self.queries}

    def defaults(self) -> dict[str, Any]:
        return self.base.defaults()

    def setup(self, round: Round) -> None:
        self.base.setup(round)
        self.personalised, self.has_global_model = self.base.personalised, self.base.has_global_model

    def equip(self, client: Client, round: Round) -> None:
        self.base.equip(client, round)

    def select(self, round: Round) -> Sequence[str]:
        return self.base.select(round)

    def instruct(self, round: Round, client: str) -> Parts:
        return self.base.instruct(round, client)

    def instruct_evaluation(self, round: Round, client: str) -> Parts:
        return self.base.instruct_evaluation(round, client)

    def instruct_personalising(self, round: Round, client: str) -> Parts | None:
        return self.base.instruct_personalising(round, client)

    def workload(self, round: Round, client: str) -> float:
        return self.base.workload(round, client)

    def reply_bytes(self, round: Round, client: str) -> int | None:
        return self.base.reply_bytes(round, client)

    def expects(self, round: Round) -> dict[str, Part]:
        return self.base.expects(round)

    def aggregate(self, updates: Updates) -> Weights | None:
        return self.base.aggregate(updates)

    def follow_up(self, round: Round, cohort: Sequence[str], ask: Ask) -> None:
        self.base.follow_up(round, cohort, ask)

    def conclude(self, round: Round, ask: Ask) -> None:
        self.base.conclude(round, ask)

    def report(self, round: Round) -> Sequence[Exhibit]:
        return self.base.report(round)

    def report_pooled(self, round: Round, clients: Iterable[ClientData]) -> Sequence[Exhibit]:
        return self.base.report_pooled(round, clients)

    def describe(self, round: Round, client: str) -> dict[str, Cell]:
        return self.base.describe(round, client)

    def export(self, round: Round, folder: Path) -> None:
        self.base.export(round, folder)

    def explain(self, round: Round, rows: NewRows) -> dict[str, Any] | None:
        return self.base.explain(round, rows)

    def state_dict(self) -> dict[str, Any]:
        own = {name: value for name, value in super().state_dict().items() if name not in _REBUILT}
        return own | {_OF_BASE + name: value for name, value in self.base.state_dict().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        inner = {name: value for name, value in state.items() if name.startswith(_OF_BASE)}
        super().load_state_dict({name: value for name, value in state.items() if name not in inner})
        self.base.load_state_dict({name.removeprefix(_OF_BASE): value for name, value in inner.items()})

"""Learning one ranking from every client's log of choices: Oki and Sakaue 2026 (arXiv:2602.01682)."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from fedsim import Answer, Exhibit, InputError, Note, Part, Parts, Round, RunError, Strategy, Table, Updates
from fedsim.clients.optimization.inverse.client import OPENING, OUTCOME, PLACE, RANKING, open_log
from fedsim.clients.optimization.inverse.estimates import EXACT_UP_TO
from fedsim.clients.optimization.inverse.learner import Learner, OnCycle, Rule, mistake_bound
from fedsim.toolkit.data import in_order

logger = logging.getLogger("fedsim")

_FILE = "ranking.csv"
_IDLE_ROUNDS_AT_MOST = 1000


class InverseOptimization(Strategy):
    """Learns one ranking from the clients' logs of choices (Oki and Sakaue 2026, arXiv:2602.01682).

    Each round, the server sends its ranking and learns from the comparisons that come back. The run ends when the logs
    do.
    """

    client = "inverse-optimization"
    has_global_model = False
    outputs = (_FILE,)
    queries: Mapping[str, Answer] = {OPENING: open_log}
    reads_each_later = True

    def __init__(
        self,
        rule: Annotated[Rule, Field(description="How the items' worth is estimated.")] = "centroid",
        on_cycle: Annotated[
            OnCycle, Field(description="When choices contradict each other, forget them all or skip the latest.")
        ] = "restart",
        turns: Annotated[
            bool, Field(description="Select one client per round: the one whose next row is earliest.")
        ] = False,
    ) -> None:
        self.turns, self.learner = turns, Learner((), rule, on_cycle)
        self.waiting: dict[str, list[int]] = {}
        """For each client with choices left, the next one's index among its rows, and its row in the source."""
        self.choices = self.mistakes = self.last_mistake = self.last_heard = 0
        self.regret: float | None = None

    def defaults(self) -> dict[str, Any]:
        return {"rounds": 10**6, "data.test": 0, "evaluate.every": 0}

    def select(self, round: Round) -> Sequence[str]:
        if not self.learner.items:
            self._open_logs(round)
        if round.number - self.last_heard > _IDLE_ROUNDS_AT_MOST:
            raise RunError(f"no choice has come for {_IDLE_ROUNDS_AT_MOST} rounds. Lower `quorum`, or check `devices`.")
        ready = [client for client in round.named(round.available) if client in self.waiting]
        if self.turns:
            return sorted(ready, key=lambda client: self.waiting[client][1])[:1]
        drawn = round.rng("select").permutation(len(ready))[: round.clients_per_round]
        return [ready[index] for index in sorted(drawn)]

    def instruct(self, round: Round, client: str) -> Parts:
        return {RANKING: self.learner.ranking, PLACE: self.waiting[client][0]}

    def instruct_evaluation(self, round: Round, client: str) -> Parts:
        return {RANKING: self.learner.ranking}

    def expects(self, round: Round) -> dict[str, Part]:
        return {OUTCOME: Part()}

    def aggregate(self, updates: Updates) -> None:
        outcomes, round, push = updates.part(OUTCOME).each(), updates.round, Counter[str]()
        for client, outcome in outcomes.items():
            push.update(outcome["push"])
            self.waiting[client] = outcome["next"]
            if outcome["regret"] is not None:
                self.regret = (self.regret or 0) + outcome["regret"]
            if outcome["is_mistake"]:
                self.mistakes, self.last_mistake = self.mistakes + 1, round.number
        self.waiting = {client: ahead for client, ahead in self.waiting.items() if ahead}
        self.choices, self.last_heard = self.choices + len(outcomes), round.number
        self.learner.learn((pair for outcome in outcomes.values() for pair in outcome["comparisons"]), push)
        round.record(mistakes=self.mistakes, **{} if self.regret is None else {"regret": self.regret})
        round.record(contradictions=self.learner.cycles)
        if not self.waiting:
            round.stop()

    def report(self, round: Round) -> Sequence[Exhibit]:
        learner, size = self.learner, len(self.learner.items)
        last = f", the last in round {self.last_mistake:,}" if self.mistakes else ""
        story = [f"The learner made {self.mistakes:,} mistakes in {self.choices:,} choices among {size} items{last}."]
        if learner.rule != "gradient":
            bound = f"Without false choices, at most {mistake_bound(size, learner.rule):,.0f} rounds hold a mistake"
            story.append(
                bound + (", if the centroid is exact." if learner.rule == "centroid" and size > EXACT_UP_TO else ".")
            )
            story.append(f"It knows the order of {learner.above.sum():,} of the {size * (size - 1) // 2:,} pairs.")
        if learner.cycles and learner.on_cycle == "restart":
            story.append(
                f"Restarts after a contradiction: {learner.cycles:,}. So the ranking rests on the last "
                f"{learner.steps - learner.last_cycle:,} rounds alone."
            )
        return [Note(" ".join(story), conclusion=True), self._ranking()]

    def export(self, round: Round, folder: Path) -> None:
        self._ranking().write_csv(folder / _FILE)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"learner": vars(self.learner)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self.learner).update(state["learner"])
        super().load_state_dict(state | {"learner": self.learner})

    def _open_logs(self, round: Round) -> None:
        answers = round.ask(OPENING, {client: {} for client in round.clients}, {OPENING: Part()})
        for client, reason in answers.dropped.items():
            logger.warning("Client %s takes no part, because it did not list its items: %s.", client, reason)
        openings = answers.part(OPENING).each()
        for client in [client for client, opening in openings.items() if opening is None]:
            logger.warning("Client %s takes no part, because its min_count lets no single choice leave.", client)
            del openings[client]
        if not openings:
            raise InputError(
                "no site has opened its log, because inverse-optimization sends each row's choice to the server. "
                "If the choices may leave the sites, set privacy.min_count to 1."
            )
        self.waiting = {client: opening["next"] for client, opening in openings.items() if opening["next"]}
        if not self.waiting:
            raise InputError("no training row has a choice to learn from. Fill in the column `chosen`.")
        items = in_order({item for opening in openings.values() for item in opening["items"]})
        try:
            self.learner = Learner(items, self.learner.rule, self.learner.on_cycle, round.seed)
        except ValueError as error:
            raise InputError(f"the clients' logs together: {error}.") from None

    def _ranking(self) -> Table:
        learner, ranking = self.learner, self.learner.ranking
        indices = [learner.items.index(item) for item in ranking]
        columns = {"rank": range(1, len(ranking) + 1), "item": ranking, "estimate": learner.worth[indices]}
        columns |= {
            "best_rank": 1 + learner.above.sum(axis=0)[indices],
            "worst_rank": len(indices) - learner.above.sum(axis=1)[indices],
        }
        caption = "Only the order means anything. The last two columns give the ranks that the choices still allow."
        return Table("The learned ranking", columns, caption)

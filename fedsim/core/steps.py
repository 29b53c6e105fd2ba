"""A round of several steps, written as straight code."""

from abc import abstractmethod
from collections.abc import Callable, Generator
from dataclasses import dataclass

from fedsim.common.parts import Parts, Weights
from fedsim.core.replies import Part
from fedsim.core.round import Round, Updates
from fedsim.core.strategy import Strategy


@dataclass(frozen=True)
class Step:
    """One request to the cohort, which each client answers with its `work`."""

    instruction: Parts | Callable[[str], Parts]
    """The same for all, or a function of the client's name."""
    expects: dict[str, Part]

    def instruct(self, client: str) -> Parts:
        return self.instruction(client) if callable(self.instruction) else self.instruction


Steps = Generator[Step, Updates, Weights | None]


class SteppedStrategy(Strategy):
    """`steps` takes the place of `instruct`, `expects` and `aggregate`."""

    @abstractmethod
    def steps(self, round: Round) -> Steps:
        """One round: it yields each step, is given its replies, and returns the change to the model or None.

        A step goes to the clients that counted in the one before. The code up to the first step may run several
        times, so it must change nothing.
        """

    def instruct(self, round: Round, client: str) -> Parts:
        return self._first_step(round).instruct(client)

    def expects(self, round: Round) -> dict[str, Part]:
        return self._first_step(round).expects

    def instruct_evaluation(self, round: Round, client: str) -> Parts:
        return Strategy.instruct(self, round, client)

    def aggregate(self, updates: Updates) -> Weights | None:
        next(steps := self.steps(round := updates.round))
        round.first_step = None
        while True:
            try:
                step = steps.send(updates)
            except StopIteration as end:
                change: Weights | None = end.value
                return change
            updates = round.train({client: step.instruct(client) for client in updates.clients}, step.expects)

    def _first_step(self, round: Round) -> Step:
        step: Step = round.first_step or next(self.steps(round))
        round.first_step = step
        return step

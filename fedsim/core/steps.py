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
    """One request that a `SteppedStrategy` yields. Each client answers it with its `work`.

    Attributes:
        instruction: The parts to send to every client, or a function from a client's name to its parts.
        expects: The parts of a reply.
    """

    instruction: Parts | Callable[[str], Parts]
    expects: dict[str, Part]

    def instruct(self, client: str) -> Parts:
        """The parts that one client is sent."""
        return self.instruction(client) if callable(self.instruction) else self.instruction


Steps = Generator[Step, Updates, Weights | None]
"""The return type of `SteppedStrategy.steps`."""


class SteppedStrategy(Strategy):
    """A strategy whose round has several exchanges with the clients, written as one generator.

    Override `steps` in place of `instruct`, `expects` and `aggregate`.

    Examples:
        >>> import fedsim
        >>> class Once(fedsim.SteppedStrategy):  # FedAvg, as a round of one step
        ...     def steps(self, round):
        ...         expects = {"weights": fedsim.Part(round.weights, "sum")}
        ...         updates = yield fedsim.Step({"weights": round.weights}, expects)
        ...         return updates.mean()
        >>> run = fedsim.run({"data": "wine", "strategy": Once, "rounds": 2}, report=False)
    """

    @abstractmethod
    def steps(self, round: Round) -> Steps:
        """Run one round: yield each `Step`, receive its `Updates`, and return the change to the model or None.

        A step goes to the clients whose replies to the previous step were accepted. The code before the first `yield`
        may run several times, so it must change nothing.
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

"""Exchanges beside training, in which a strategy asks clients something and no model changes."""

from typing import Protocol

from fedsim.exchange.messages import Exchange, Part
from fedsim.exchange.tally import Tally
from fedsim.exchange.updates import Updates
from fedsim.parts import Parts

TOPIC = "query"
"""The part of an instruction that says which of the strategy's `queries` it is."""


class Answers(Updates):
    """The replies to a query. There may be none."""

    def __init__(self, exchange: Exchange, tally: Tally) -> None:
        super().__init__(exchange, tally)
        self.dropped = tally.dropped
        """The reason for each client whose reply does not count."""
        self.bytes_up = tally.bytes_up


class Ask(Protocol):
    def __call__(self, topic: str, instructions: dict[str, Parts], expects: dict[str, Part]) -> Answers:
        """Send each of these clients its instruction, and wait for the replies."""

"""What a run needs of a runtime whose clients keep their rows and their state to themselves."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fedsim.engine.federation import Federation
from fedsim.exchange.messages import Exchange
from fedsim.runtimes.sites import Dispatch, Sites
from fedsim.scenario.document import Document
from fedsim.store.identity import Identity


class Coordinator(ABC):
    @abstractmethod
    def federation(self, document: Document, stored: Identity | None, autos: dict[str, Any] | None) -> Federation:
        """With a `Census` in place of the rows. `stored` is the identity of the run to resume."""

    @abstractmethod
    def host(self, federation: Federation, sites: Sites, loop: Callable[[Dispatch], None], folder: Path) -> None:
        """Run the loop."""

    @abstractmethod
    def hand_over(self, sites: Sites, exchange: Exchange) -> dict[str, Any]:
        """Give each site the instruction of a last evaluation, for its final model. Returns the clients' reports."""

    @abstractmethod
    def release(self) -> None:
        """For a run that had already finished: tell any site that is still waiting that it has ended."""

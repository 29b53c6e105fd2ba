"""The place where a scenario's options act at a site, on every runtime."""

from collections.abc import Iterable
from typing import Any, Protocol

from fedsim.base.client import Client
from fedsim.data.rows import ClientData
from fedsim.exchange.messages import Failure, Reply
from fedsim.parts import Parts
from fedsim.randomness import SecretSeed

RESERVED = "fedsim"
"""The part of an instruction, and the key of a client's state, that belong to its `Conduct`. No client sees them."""


class Conduct(Protocol):
    """What a site does round its client's work, whatever the method: privacy and compression."""

    @property
    def obstacle(self) -> str | None:
        """Why it needs the clients one at a time."""

    @property
    def secret(self) -> SecretSeed | None:
        """What a simulated client's training must follow in place of the seed."""

    def outside_training(self, data: ClientData) -> ClientData:
        """The rows as any other hook may use them."""

    def view(self, instruction: Parts, data: ClientData) -> ClientData:
        """The rows as the client may use them in training."""

    def seal(self, reply: Reply, instruction: Parts, state: Parts, kept: Any, data: ClientData) -> Reply | Failure:
        """What the site sends. `kept` is what the last call left in `state` under `RESERVED`."""

    def answer(self, instruction: Parts, data: ClientData) -> Parts:
        """The reply to a query that has a `RESERVED` part."""

    def release(self, clients: Iterable[str]) -> dict[str, Any]:
        """Give up what it remembers of these clients outside their state, for another process to `adopt`."""

    def adopt(self, memory: dict[str, Any]) -> None:
        """Take over what `release` gave."""


def conduct_of(client: Client) -> Conduct | None:
    return vars(client).get("_conduct")


def outside_training(client: Client, data: ClientData) -> ClientData:
    conduct = conduct_of(client)
    return conduct.outside_training(data) if conduct else data


def set_conduct(client: Client, conduct: Conduct) -> None:
    vars(client)["_conduct"] = conduct  # not setattr: a client may be a frozen dataclass

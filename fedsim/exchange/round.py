"""The server's view of the round in progress."""

import math
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, SupportsFloat

import numpy as np
import torch
from numpy.typing import NDArray

from fedsim.exchange.candidates import Candidates
from fedsim.exchange.spilling import Overflow
from fedsim.parts import Parts, Weights
from fedsim.randomness import SecretSeed, keyed_globals, secret_globals, stream
from fedsim.roster import Roster

if TYPE_CHECKING:
    from fedsim.exchange.queries import Ask
    from fedsim.models.model import Model
    from fedsim.topology.mixing import Mixing
    from fedsim.topology.schedule import Topology

TIMELINE = "timeline"
RESERVED_FIGURES = frozenset(
    {"round", "seconds", "clock", "clients", "bytes_up", "bytes_down", "train_loss", "dropped", TIMELINE}
)


@dataclass
class Round:
    number: int
    """From 1. It is 0 in `Strategy.setup`."""
    weights: Weights
    """The global model at the start of the round. Read it; do not write into it."""
    clients: Sequence[str]
    """Every client of the federation."""
    clients_per_round: int
    seed: int = 0
    buffers: frozenset[str] = frozenset()
    """The weights that are no parameters, such as BatchNorm's statistics."""
    model: "Model | None" = None
    """The network, and in `preparation` the data's columns and classes. Flower's own loop gives none."""
    topology: "Topology | None" = None
    """The scenario's graph, for a strategy that `uses_topology`."""
    dtype: torch.dtype = torch.float32
    """The scenario's `runtime.precision`."""
    is_evaluated: bool = field(default=False, init=False)
    """Whether an evaluation is due after this round, for figures that are too costly for every round."""
    edge_bytes: int | None = field(default=None, init=False)
    """What the nodes sent each other. A strategy that only relays sets it, and it replaces the server's traffic."""
    planned: int | None = None
    """The scenario's `rounds`, which a resumed run may have raised. Flower's own loop gives none."""
    rows: NDArray[np.int64] | None = field(default=None, init=False)
    """Each client's count of training rows, in the order of `clients`. Flower's own loop gives none."""
    speeds: NDArray[np.float64] | None = field(default=None, init=False)
    """Likewise each device's rows a second, in a run on the clock. It is infinite where none is stated."""
    free: Candidates | None = field(default=None, init=False)
    """Read it through `available` or `sample`."""
    overflow: Overflow | None = field(default=None, init=False)
    """When and where the replies go to disk."""
    draw: int = field(default=0, init=False)
    """How often `select` has run in this round. It runs whenever a place is free in an asynchronous one."""
    ask: "Ask | None" = field(default=None, init=False)
    """In `select`, the way to put one of the strategy's `queries`."""
    sent: dict[str, Parts] = field(default_factory=dict, init=False)
    """In `aggregate`, on the clock: the instruction that each reply answers."""
    durations: dict[str, float] = field(default_factory=dict, init=False)
    """Likewise the simulated seconds that each reply took."""
    staleness: dict[str, int] = field(default_factory=dict, init=False)
    """With a `buffer`, how many updates the model has had since each reply's instruction."""
    figures: dict[str, float | None] = field(default_factory=dict, init=False)
    reports: dict[str, Any] = field(default_factory=dict, init=False)
    """In `Strategy.report`, what each client's own `report` gave."""
    stopped: bool = field(default=False, init=False)
    hook_secret: SecretSeed | None = field(default=None, init=False, repr=False)
    """What the global generators follow in the server's hooks, in a deployment or under Flower's privacy wrappers."""

    def seeding(self, hook: str) -> AbstractContextManager[None]:
        """The global generators for one of the server's hooks."""
        key = self.seed, hook, self.draw_key, self.number
        return keyed_globals(*key) if self.hook_secret is None else secret_globals(self.hook_secret, *key)

    def rng(self, purpose: str) -> np.random.Generator:
        """A generator that depends only on the seed, the purpose and the round."""
        return stream(self.seed, purpose, self.draw_key, self.number)

    @property
    def draw_key(self) -> str:
        return str(self.draw) if self.free is not None and self.draw else ""

    @property
    def available(self) -> NDArray[np.int64]:
        """In `select`, the places in `clients` of those that are online and not at work."""
        return np.arange(len(self.clients)) if self.free is None else self.free.places

    def sample(self, count: int, purpose: str = "select") -> list[str]:
        """A uniform sample of the available clients. Unlike `available`, it does not cost by the population."""
        rng = self.rng(purpose)
        return self.named(self.free.draw(rng, count) if self.free else rng.choice(len(self.clients), count, False))

    def place_of(self, client: str) -> int:
        return self.clients.numbers[client] if isinstance(self.clients, Roster) else self.clients.index(client)

    def named(self, places: Iterable[int]) -> list[str]:
        """The clients at these places, in the order of `clients`."""
        return [self.clients[place] for place in sorted(map(int, places))]

    def mixing(self, present: Iterable[str] | None = None) -> "Mixing":
        """This round's graph and its weights, among all the clients or only those present."""
        if self.topology is None:
            raise ValueError("the round has no graph; set `uses_topology = True` on the strategy")
        return self.topology.mixing(self.number, self.clients if present is None else present)

    def record(self, **figures: SupportsFloat) -> None:
        """Add the method's own figures to this round's line. The latest of each is also a final metric."""
        if taken := RESERVED_FIGURES.intersection(figures):
            raise ValueError(f"rounds.jsonl already has {min(taken)!r}; record the figure under another name")
        self.figures |= {name: as_figure(value) for name, value in figures.items()}

    def stop(self) -> None:
        """End the run after this round."""
        self.stopped = True


def as_figure(value: SupportsFloat) -> float | None:
    """A number as JSON can hold it."""
    number = float(value)
    return number if math.isfinite(number) else None

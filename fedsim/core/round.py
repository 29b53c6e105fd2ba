"""The server's view of a round: what it knows, what it sends, and what comes back."""

import copy
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Protocol, Self, SupportsFloat

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim.common.errors import Diverged, RunError, SettingError, suggest
from fedsim.common.floor import Floor
from fedsim.common.parts import WEIGHTS, Parts, Weights, as_part, map_tensors, part_bytes, tensors_of
from fedsim.common.randomness import SecretSeed, keyed_globals, secret_globals, stream
from fedsim.core.candidates import Candidates
from fedsim.core.replies import WITHHELD, Part, PartialAggregate, aggregate_in_turn
from fedsim.core.spill import Overflow, Spill
from fedsim.data.federated import Roster, Rows
from fedsim.models.model import Model

logger = logging.getLogger("fedsim")

if TYPE_CHECKING:  # networkx is slow to import
    from fedsim.core.topology.mixing import Mixing
    from fedsim.core.topology.schedule import Topology

TIMELINE = "timeline"
RESERVED_METRICS = frozenset(
    {"round", "seconds", "clock", "clients", "bytes_up", "bytes_down", "train_loss", "dropped", TIMELINE}
)
_NAMED_AT_MOST = 5

Metrics = dict[str, float | None]


class Ask(Protocol):
    """The function with which a strategy sends one of its `queries`: `ask(topic, instructions, expects)`."""

    def __call__(self, topic: str, instructions: dict[str, Parts], expects: dict[str, Part]) -> "Updates":
        """Send each of these clients its instruction for one of the strategy's `queries`, and wait for the answers."""


def _too_early(*_: object, **__: object) -> NoReturn:
    raise RuntimeError("the clients can be asked only in `select` and `aggregate`, and not in Flower's own loop")


@dataclass
class Round:
    """What the server knows in one round. Every hook of a strategy is given it, `aggregate` as `updates.round`.

    Flower's own loop gives no `model`, `planned` or `rows`.

    Attributes:
        number: The round's number, from 1. It is 0 in `Strategy.setup`.
        weights: The global model at the start of the round. Do not write into it.
        clients: The names of all the clients.
        clients_per_round: The size of the cohort.
        seed: The scenario's seed.
        buffers: The names of the weights that are not parameters, such as BatchNorm's statistics.
        model: The model. Its `preparation` has the data's columns and classes.
        topology: The scenario's graph, for a strategy that sets `uses_topology`.
        dtype: The scenario's `runtime.precision`.
        planned: The scenario's `rounds`, which a resumed run may have raised.
        rows: Each client's number of training rows, in the order of `clients`.
        speeds: On the simulated clock, each client's rows per second. It is infinite where no speed is stated.
        secret: The seed of the global generators in the server's hooks, where they must not be predictable.
        data: The server's own rows, from `data.server`. It has no rows where `setup` runs at a site or to predict.
        floor: The scenario's disclosure floor, for what the strategy asks for, stores and publishes.
        sees_each_site: Whether real sites would send their sums unmasked, so that each must apply the floor itself.
        has_secure_sum: Whether secure aggregation is on. Every part must then be read as a sum.
        privacy_level: The scenario's `privacy.level`. Under it, a strategy may have no `queries` after `setup`.
        is_evaluated: Whether an evaluation follows this round. Use it for metrics too costly for every round.
        ask: Sends a query, in `select` and `aggregate`.
        sent: On the simulated clock, in `aggregate`: the instruction that each reply answers.
        durations: On the simulated clock, the seconds that each reply took.
        staleness: In asynchronous training, how many updates the model has had since each reply's instruction.
        edge_bytes: What the clients sent each other. If a strategy sets it, it replaces the server's traffic.
        reports: In `Strategy.report`, what each client's own `report` gave.
    """

    number: int
    weights: Weights
    clients: Sequence[str]
    clients_per_round: int
    seed: int = 0
    buffers: frozenset[str] = frozenset()
    model: Model | None = None
    topology: "Topology | None" = None
    dtype: torch.dtype = torch.float32
    planned: int | None = None
    rows: NDArray[np.int64] | None = None
    speeds: NDArray[np.float64] | None = None
    secret: SecretSeed | None = field(default=None, repr=False)
    data: Rows | None = field(default=None, repr=False)
    floor: Floor = field(default_factory=Floor)
    sees_each_site: bool = False
    has_secure_sum: bool = False
    privacy_level: str | None = None

    def __post_init__(self) -> None:
        """What follows belongs to one round, and starts afresh in the next."""
        self.is_evaluated = False
        self.ask: Ask = _too_early
        self.train: Callable[[dict[str, Parts], dict[str, Part]], Updates] = _too_early
        """A further step of the clients' `work`, for a `SteppedStrategy`."""
        self.first_step: Any = None
        """Likewise: what its `steps` began with, so that it is made once for all the clients."""
        self.free: Candidates | None = None
        """Read it through `available` or `sample`."""
        self.draw = 0
        """How often `select` has run in this round. In an asynchronous round it runs whenever a slot is free."""
        self.is_relay = False
        """Whether the cohort trains one after another, as the strategy's `relay_order` has asked."""
        self.sent: dict[str, Parts] = {}
        self.durations: dict[str, float] = {}
        self.staleness: dict[str, int] = {}
        self.edge_bytes: int | None = None
        self.reports: dict[str, Any] = {}
        self.metrics: Metrics = {}
        self.stopped = False

    def at(self, number: int, weights: Weights) -> Self:
        """Make another round of the same run, with this number and these weights."""
        return replace(self, number=number, weights=weights)

    def seeding(self, hook: str) -> AbstractContextManager[None]:
        """A block in which the global generators are seeded for one of the server's hooks."""
        key = self.seed, hook, self.draw_key, self.number
        return keyed_globals(*key) if self.secret is None else secret_globals(self.secret, *key)

    def rng(self, purpose: str) -> np.random.Generator:
        """A generator that depends only on the seed, the purpose and the round."""
        return stream(self.seed, purpose, self.draw_key, self.number)

    @property
    def draw_key(self) -> str:
        """Tells apart the random draws of several calls of `select` in one asynchronous round."""
        return str(self.draw) if self.free is not None and self.draw else ""

    @property
    def available(self) -> NDArray[np.int64]:
        """In `select`, the indices in `clients` of those that are online and not at work."""
        return np.arange(len(self.clients)) if self.free is None else self.free.indices

    def sample(self, count: int, purpose: str = "select") -> list[str]:
        """Draw `count` available clients uniformly. Unlike `available`, it is fast in a population of any size."""
        rng = self.rng(purpose)
        return self.named(self.free.draw(rng, count) if self.free else rng.choice(len(self.clients), count, False))

    def batches(self, size: int, steps: int) -> Iterator[Rows]:
        """Give `steps` batches of the server's rows, shuffled for each pass. A pass's last batch may be short."""
        if not self.data:
            raise SettingError("data.server", "the strategy needs rows at the server. Give a share, or a source.")
        rows, rng = self.data, self.rng("server batches")
        passes = (torch.from_numpy(rng.permutation(len(rows))).split(size) for _ in range(steps))
        return map(rows.take, islice(chain.from_iterable(passes), steps))

    def index_of(self, client: str) -> int:
        """The index of a client in `clients`."""
        return self.clients.numbers[client] if isinstance(self.clients, Roster) else self.clients.index(client)

    def named(self, places: Iterable[int]) -> list[str]:
        """The names of the clients at these indices, in the order of `clients`."""
        return [self.clients[index] for index in sorted(map(int, places))]

    def mixing(self, present: Iterable[str] | None = None) -> "Mixing":
        """This round's graph and its weights, among all the clients or only those present."""
        if self.topology is None:
            raise ValueError("the round has no graph; set `uses_topology = True` on the strategy")
        return self.topology.mixing(self.number, self.clients if present is None else present)

    def record(self, **metrics: SupportsFloat) -> None:
        """Add the method's own metrics to this round's line. The latest of each is also a final metric."""
        if taken := RESERVED_METRICS.intersection(metrics):
            raise ValueError(f"rounds.jsonl already has {min(taken)!r}; record the metric under another name")
        self.metrics |= {name: as_metric(value) for name, value in metrics.items()}

    def stop(self) -> None:
        """End the run after this round."""
        self.stopped = True


def as_metric(value: SupportsFloat) -> float | None:
    """Convert a number to a float that JSON can hold. NaN and infinity become None."""
    number = float(value)
    return number if math.isfinite(number) else None


class Op(StrEnum):
    """What a request asks a client to do. A transform lists those that it acts on in `ops`."""

    TRAIN = "train"
    PERSONALISE = "personalise"
    """A training that sends nothing, and leaves no trace in a kept optimiser."""
    QUERY = "query"
    TRANSFORM = "transform"
    """A phase of a transform's own protocol. The instruction has the message under that transform's name."""
    EVALUATE = "evaluate"
    SCORE = "score"
    """An evaluation of the global model itself, for a server that has no test rows."""
    MEASURE = "measure"
    VALIDATE = "validate"
    """The final model's detailed sums on test rows, which give its intervals, calibration and subgroups."""
    FINISH = "finish"

    @property
    def kind(self) -> str:
        """Flower's type of message. It also keys the random streams, so these words never change."""
        if self in (Op.TRAIN, Op.PERSONALISE):
            return "train"
        return "query" if self in (Op.QUERY, Op.TRANSFORM) else "finish" if self is Op.FINISH else "evaluate"


class Header(NamedTuple):
    """What travels beside one client's instruction, and is no part of it."""

    op: Op
    topic: str = ""
    """Which query it is, or which phase."""
    step_limit: int | None = None
    orders: Mapping[str, Any] = {}
    """JSON for the client's half of each transform, by its name."""


@dataclass(frozen=True)
class Request:
    """One operation for one cohort, on its way from the server. A transform's `around` is given it.

    Attributes:
        op: What is asked.
        round: The round in which it is asked.
        instructions: The parts that each client is sent.
        expected: The parts that a reply must have.
        topic: Which query it is, if it is one.
        step_limits: The most steps for each client that does partial work.
        orders: By client, the JSON for the client half of each transform.
    """

    op: Op
    round: Round
    instructions: dict[str, Parts]
    expected: dict[str, Part]
    topic: str = ""
    step_limits: dict[str, int] = field(default_factory=dict)
    orders: dict[str, dict[str, Any]] = field(default_factory=dict)

    def header(self, client: str) -> Header:
        """What travels beside one client's instruction."""
        return Header(self.op, self.topic, self.step_limits.get(client), self.orders.get(client, {}))

    def with_orders(self, name: str, orders: Callable[[str], Any]) -> Self:
        """A copy that carries `orders(client)` to the transform `name`, which finds it in `context.orders`."""
        return replace(self, orders={c: self.orders.get(c, {}) | {name: orders(c)} for c in self.instructions})

    def reading_each(self) -> Self:
        """A copy whose replies come back one by one, and not only as a sum."""
        return replace(self, expected={name: replace(part, read="each") for name, part in self.expected.items()})

    def received_by(self, client: str) -> Weights:
        """The weights that a client was sent, from which its update is measured."""
        sent = tensors_of(self.instructions[client].get(WEIGHTS))
        return self.round.weights | sent if sent else self.round.weights

    @cached_property
    def bytes_down(self) -> int:
        """The size of the instructions and orders, summed over the clients."""
        sizes: dict[int, int] = {}  # a part that many clients share is measured once
        total = sum(part_bytes("orders", orders) for orders in self.orders.values())
        total += len(self.instructions) * part_bytes("topic", self.topic) if self.topic else 0
        for instruction in self.instructions.values():
            for name, part in instruction.items():
                if id(part) not in sizes:
                    sizes[id(part)] = part_bytes(name, part)
                total += sizes[id(part)]
        return total

    def aggregate(self, replies: Mapping[str, Any]) -> PartialAggregate:
        """Check one chunk's replies, and add them up."""
        return aggregate_in_turn(replies.items(), self.expected, self.received_by)

    def collect(
        self, chunks: Iterable[PartialAggregate], quorum: int, overflow: Overflow | None = None
    ) -> PartialAggregate:
        """Add up the chunks in their fixed order. Too few good replies end the run."""
        total, reads_each = PartialAggregate(), any(part.read == "each" for part in self.expected.values())
        spill = Spill(overflow) if overflow and reads_each else None
        for chunk in chunks:
            total.add(chunk)
            if spill:
                spill.admit(chunk.each, total.each)
        if spill and spill.hand_back(total.each):
            total.spill = spill
        if total.dropped or len(total.examples) < quorum:
            self._name_dropped(total, quorum)
        return total.on_cpu()

    def _name_dropped(self, total: PartialAggregate, quorum: int) -> None:
        number, asked = self.round.number, len(self.instructions)
        dropped = [(client, total.dropped[client]) for client in self.instructions if client in total.dropped]
        activity = {"train": "training", "evaluate": "the evaluation", "query": "a query"}[self.op.kind]
        if len(total.examples) < quorum:
            count = f"only {len(total.examples)} of {asked} replies are good, under the quorum of {quorum}"
            client, reason = dropped[0]
            is_not_finite = "finite number" in reason or "NaN" in reason
            hint = " If training has diverged, lower train.lr." if is_not_finite else ""
            raise (Diverged if is_not_finite else RunError)(
                f"round {number}, {activity}: {count if total.examples else 'every reply is bad'}. "
                f"Client {client}: {reason}.{hint}"
            )
        for client, reason in dropped[:_NAMED_AT_MOST]:
            logger.warning("Round %d: client %s is left out of %s: %s.", number, client, activity, reason)
        if len(dropped) > _NAMED_AT_MOST:
            more = len(dropped) - _NAMED_AT_MOST
            logger.warning("Round %d: %d more clients are left out of %s.", number, more, activity)


Send = Callable[[Request], Iterable[PartialAggregate]]
"""Sends a request, and gives the replies chunk by chunk, in a fixed order."""


class Updates:
    """The accepted replies of a round or a query, as `Strategy.aggregate` is given them.

    A client's update is its trained weights minus the weights that it received. `mean()` and `stacked()` give the
    updates, and `part(name)` gives any other part.

    Attributes:
        round: The round.
        clients: The names of the clients whose replies were accepted.
        examples: Their numbers of examples, in the same order.
        losses: Their training losses, in the same order.
        bytes_up: The size of their replies.
        dropped: The reason for each client whose reply was rejected.
        too_small: The real sites that withheld their reply under the disclosure floor.
        expected: The parts that the strategy declared.
    """

    def __init__(self, request: Request, replies: PartialAggregate) -> None:
        self.round = request.round
        self.clients = self._clients = [client for client in request.instructions if client in replies.examples]
        self.examples = [replies.examples[client] for client in self.clients]
        self.losses = [replies.losses.get(client) for client in self.clients]
        self.bytes_up, self.dropped = replies.bytes_up, replies.dropped
        self.too_small = [client for client, reason in replies.dropped.items() if reason == WITHHELD]
        self.expected = request.expected
        self._replies = replies
        self._count: float | None = None
        self._withheld: dict[str, str] = {}

    def __len__(self) -> int:
        """Where privacy hides who replied, the number of clients that the mean stands for."""
        return int(self._count) if self._count and "clients" in self._withheld else len(self.clients)

    def mean(self) -> Weights:
        """The mean update, weighted by examples unless the strategy declared otherwise."""
        mean: Weights = self.part(WEIGHTS).mean()
        return mean

    def stacked(self) -> Weights:
        """Each tensor's updates along a leading axis, in the order of `clients`. Large ones are mapped from disk."""
        stacked: Weights = self.part(WEIGHTS).stacked()
        return stacked

    def part(self, name: str) -> "ReceivedPart":
        """One part of all the replies. It has `sum()`, `mean()`, `stacked()` and `each()`."""
        if name not in self.expected:
            raise LookupError(f"`expects` declares no part {name!r}. {suggest(name, self.expected)}")
        return ReceivedPart(name, self.expected[name], self._count_in(name), self._replies, self._clients)

    def with_mean(self, mean: Weights, count: float | None = None) -> Self:
        """A copy with another mean update, for a wrapper or a transform to pass on.

        The copy has no other part, and no single client's update.

        Args:
            mean: The new mean update.
            count: The number of examples or clients that the mean stands for. By default it is unchanged.
        """
        other, count = copy.copy(self), self._count_in(WEIGHTS) if count is None else count
        other._count, other.expected = count, {WEIGHTS: replace(self.expected[WEIGHTS], read="sum")}
        other._replies = PartialAggregate(sums={WEIGHTS: {name: step * count for name, step in mean.items()}})
        return other

    def withholding(self, key: str, *names: str) -> Self:
        """A copy in which reading these attributes ends the run, because the scenario's `key` hides them."""
        other = copy.copy(self)
        other._withheld = self._withheld | dict.fromkeys(names, key)
        for name in names:
            vars(other).pop(name, None)
        return other

    def _count_in(self, part: str) -> float:
        if self._count is not None:
            return self._count
        return sum(self._replies.examples.values()) if self.expected[part].weighted else len(self._clients)

    if not TYPE_CHECKING:  # or any name would pass for an attribute

        def __getattr__(self, name):
            if key := vars(self).get("_withheld", {}).get(name):
                raise RunError(
                    f"the strategy reads updates.{name}, which {key} hides. Choose another, or remove {key}."
                )
            return object.__getattribute__(self, name)


class ReceivedPart:
    """One part over all the clients. A result is a tensor or a dict of tensors, as the part was declared."""

    def __init__(self, name: str, declared: Part, count: float, replies: PartialAggregate, clients: list[str]) -> None:
        self._name = name
        self._declared = declared
        self._count = count
        self._clients = clients
        self._replies = replies

    def sum(self) -> Any:
        """The sum over clients, each multiplied by its examples if the part is `weighted`."""
        return as_part(map_tensors(Tensor.clone, self._sums()))

    def mean(self) -> Any:
        """The mean over clients, weighted by examples if the part is `weighted`."""
        return as_part(map_tensors(lambda total: total / self._count, self._sums()))

    def each(self) -> dict[str, Any]:
        """Each client's own value."""
        if self._declared.read != "each":
            raise ValueError(f"part {self._name!r} is read as a sum; declare it as 'each' to see single clients")
        return {client: self._replies.each[self._name][client] for client in self._clients}

    def stacked(self) -> Any:
        """The clients' values along a new first axis, in the order of `updates.clients`."""
        names = self._sums().keys()
        values = [tensors_of(value) or {} for value in self.each().values()]
        if spill := self._replies.spill:
            return as_part({name: spill.stack(self._name, name, self._clients) for name in names})
        return as_part({name: torch.stack([tensors[name] for tensors in values]) for name in names})

    def _sums(self) -> Weights:
        if self._declared.like is None:
            raise TypeError(f"part {self._name!r} is JSON; read it with each()")
        return self._replies.sums[self._name]

"""Whose replies make a round, and when they arrive. Without devices it is everyone who was asked, at once."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from fedsim.common.csv_text import Columns
from fedsim.common.errors import suggest
from fedsim.common.parts import WEIGHTS, Parts, Weights, apply_change, form, padded
from fedsim.core import hooks
from fedsim.core.replies import Part, PartialAggregate
from fedsim.core.round import Op, Request, Round, Send, Updates
from fedsim.core.spill import Overflow
from fedsim.runtimes.federation import Federation
from fedsim.runtimes.runtime import Runtime
from fedsim.store.checkpoint import ClientStates
from fedsim.transforms.transform import send_through

Record = dict[str, Any]
"""A line of rounds.jsonl."""


class Scheduler:
    """The loop calls `select`, `send`, `aggregate` and `close` in that order, once a round."""

    def __init__(self, federation: Federation, runtime: Runtime, states: ClientStates, overflow: Overflow) -> None:
        self._federation, self._strategy, self._spec = federation, federation.strategy, federation.spec
        self._send = send_through(federation.transforms, runtime.send)
        self._states, self._overflow = states, overflow
        # Client-level privacy noises every round, also one with no reply.
        self.quorum = 0 if federation.settings.privacy_level == "client" else federation.settings.quorum
        self.traffic: Counter[str] = Counter()
        """The bytes of this round's queries and further steps."""

    def select(self, round: Round) -> Request:
        """The request to the clients whose replies reach the server in this round."""
        return hooks.instruct_cohort(self._strategy, round, self._choose(round))

    def send(self, request: Request) -> PartialAggregate:
        """A cohort under the quorum makes an empty round."""
        if len(request.instructions) < self.quorum:
            return PartialAggregate()
        replies = self._collect(request)
        self._states.withdraw(replies.dropped)
        return replies

    def aggregate(self, request: Request, replies: PartialAggregate) -> Weights:
        """The global model after the round. The strategy may ask the clients more on the way."""
        round, strategy = request.round, self._strategy
        if len(replies.examples) < self.quorum:
            return round.weights
        updates = self._as_updates(request, replies)
        with self.asking(round):
            weights = round.weights if updates is None else hooks.aggregate(strategy, updates)
        if self._spec.queries:  # keying the generators would slow every other strategy's small rounds
            with self.asking(after := round.at(round.number, weights)), hooks.calling(strategy, "follow_up", after):
                strategy.follow_up(
                    after, [name for name in request.instructions if name in replies.examples], after.ask
                )
            round.metrics |= after.metrics
            round.stopped |= after.stopped
        return weights

    def close(self, request: Request, replies: PartialAggregate) -> Record:
        """The round's line, short of its number, its time and its metrics."""
        sent = request.bytes_down if len(request.instructions) >= self.quorum else 0
        up, down = replies.bytes_up + self.traffic["up"], sent + replies.bytes_down + self.traffic["down"]
        self.traffic.clear()
        if self._spec.pools_rows:  # the rows are at the server, so no model travels
            up = down = 0
        if request.round.edge_bytes is not None:  # what one client sends, another receives
            up = down = request.round.edge_bytes
        # The clock is in simulated seconds, of which a device with no stated speed takes none.
        record = {"clock": 0.0, "clients": len(replies.examples), "bytes_up": up, "bytes_down": down}
        return record | {"train_loss": replies.mean_loss()} | ({"dropped": replies.dropped} if replies.dropped else {})

    def state(self) -> dict[str, Any]:
        """What a checkpoint keeps. No later round changes it."""
        return {}

    def describe(self) -> Columns:
        """More columns for clients.csv."""
        return {}

    @contextmanager
    def asking(self, round: Round) -> Iterator[None]:
        """The strategy can reach the clients through the round in this block."""

        def ask(topic: str, instructions: dict[str, Parts], expects: dict[str, Part]) -> Updates:
            if topic not in self._spec.queries:
                raise LookupError(f"`queries` has no {topic!r}. {suggest(topic, self._spec.queries)}")
            return self._ask(Request(Op.QUERY, round, instructions, expects, topic), quorum=0)

        def train(instructions: dict[str, Parts], expects: dict[str, Part]) -> Updates:
            return self._ask(Request(Op.TRAIN, round, instructions, expects), self.quorum)

        before, round.ask = (round.ask, round.train), ask
        if "steps" in self._spec.strategy_traits:  # which differential privacy refuses: each step would be a release
            round.train = train
        try:
            yield
        finally:
            round.ask, round.train = before  # they refer back to the round, which would keep its weights alive

    def _ask(self, request: Request, quorum: int) -> Updates:
        replies = request.collect(self._send(request), quorum, self._overflow)
        if request.op is Op.TRAIN:
            self._states.withdraw(replies.dropped)
        self.traffic.update(up=replies.bytes_up, down=request.bytes_down + replies.bytes_down)
        updates = self._as_updates(request, replies)
        return Updates(request, PartialAggregate()) if updates is None else updates

    def _as_updates(self, request: Request, replies: PartialAggregate) -> Updates | None:
        updates: Updates | None = Updates(request, replies)
        for transform in reversed(self._federation.transforms):
            # Keying the generators for a hook that does nothing would slow each step of a round that has many.
            is_active = request.op in transform.ops and "on_server" in self._spec.transform_hooks[transform.name]
            if updates is not None and is_active:
                with hooks.calling(transform, "on_server", request.round):
                    updates = transform.on_server(updates)
        return updates

    def _choose(self, round: Round) -> list[str]:
        with self.asking(round):
            cohort = hooks.select_cohort(self._strategy, round)
        for transform in self._federation.transforms:
            with hooks.calling(transform, "select", round):
                cohort = transform.select(round, cohort)
        # Keying the generators for a hook that does nothing would slow small rounds.
        may_relay = "relay_order" in self._spec.strategy_traits
        return hooks.order_relay(self._strategy, round, cohort) if may_relay else cohort

    def _collect(self, request: Request, quorum: int | None = None) -> PartialAggregate:
        send = partial(in_slices, send=self._send) if self._spec.sends_slices else self._send
        chunks = in_relay(request, send) if request.round.is_relay else send(request)
        return request.collect(chunks, self.quorum if quorum is None else quorum, self._overflow)


def in_relay(request: Request, send: Send) -> Iterator[PartialAggregate]:
    """Each client has a request of its own, with the weights that the last good reply has left."""
    weights = request.round.weights
    for client, instruction in request.instructions.items():
        turn = replace(request, instructions={client: instruction | {WEIGHTS: weights}})
        for chunk in send(turn):
            if chunk.examples:
                weights = apply_change(weights, Updates(turn, chunk.on_cpu()).mean())
            yield chunk


def in_slices(request: Request, send: Send) -> Iterator[PartialAggregate]:
    """Clients of one size form a request of their own. Zeros fill their updates up to the declared shapes."""
    groups: dict[object, dict[str, Parts]] = {}
    for client, instruction in request.instructions.items():
        groups.setdefault(form(instruction[WEIGHTS]), {})[client] = instruction
    whole = request.expected[WEIGHTS]
    assert isinstance(whole.like, dict)
    for instructions in groups.values():
        own = replace(whole, like=next(iter(instructions.values()))[WEIGHTS])
        for chunk in send(replace(request, instructions=instructions, expected=request.expected | {WEIGHTS: own})):
            if WEIGHTS in chunk.sums:
                chunk.sums[WEIGHTS] = padded(chunk.sums[WEIGHTS], whole.like)
            if WEIGHTS in chunk.each:
                chunk.each[WEIGHTS] = {name: padded(update, whole.like) for name, update in chunk.each[WEIGHTS].items()}
            yield chunk

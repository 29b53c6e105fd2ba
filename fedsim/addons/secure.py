"""A training exchange as a secure sum: both halves.

A site trains first and answers with its keys, so the other three phases follow at once and few sites are lost in them.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fedsim.addons.addon import Addon, require_weights_sent, with_orders
from fedsim.base.strategy import Strategy
from fedsim.errors import Diverged, RunError
from fedsim.exchange.messages import Exchange, Failure, Part, Reply
from fedsim.exchange.round import Round
from fedsim.exchange.tally import Tally
from fedsim.exchange.updates import Updates
from fedsim.exhibits import Exhibit, Note
from fedsim.parts import WEIGHTS, Parts, Weights, as_change, as_vector, from_vector, shapes_digest, tensors_of
from fedsim.privacy.masking import ADVERTISE, MASK, MOST_SITES, SHARE, Member, Message, SumFailed, add_up, least_sites
from fedsim.privacy.ring import DOUBLE, NARROW, OUT_OF_RANGE, OutOfRange, Ring
from fedsim.runtimes.conduct import RESERVED
from fedsim.runtimes.sites import Dispatch

SECURE = "secure-sum"
"""The one part of a reply, and the key of a site's orders."""
_LOSS = "loss"
"""Two more values: the loss times the examples, and the examples if there is a loss."""


def _named(parts: dict[str, Weights]) -> Weights:
    return {f"{part}/{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()}


def ring_for(is_double: bool) -> Ring:
    return DOUBLE if is_double else NARROW


class SecureSum(Addon):
    def __init__(self, base: Strategy, threshold: float, cohort: int, feeds_noise: bool) -> None:
        """With `feeds_noise`, the sum goes to client-level privacy, which must not take a failed one for zero."""
        super().__init__(base)
        self._threshold, self._cohort, self._feeds_noise = threshold, cohort, feeds_noise
        self._invited = 0

    def select(self, round: Round) -> Sequence[str]:
        cohort = list(super().select(round))
        self._invited = min(len(cohort), self._cohort)
        return cohort

    def carry(self, exchange: Exchange, dispatch: Dispatch) -> Iterator[Tally]:
        place = f"round {exchange.round.number}"
        if single := [name for name, declared in exchange.expected.items() if declared.read != "sum"]:
            raise RunError(f"{place}: the strategy reads each client's {single[0]!r}, which a secure sum hides.")
        if WEIGHTS in exchange.expected:
            require_weights_sent(exchange, "privacy.secure_sum")
        session = _Session(exchange, dispatch)
        threshold = least_sites(self._threshold, max(self._invited, len(exchange.instructions)))
        try:
            words, senders = add_up(list(exchange.instructions), session.ask, session.shape, threshold)
        except SumFailed as error:
            first = next((f". Client {name}: {why}" for name, why in session.tally.dropped.items()), "")
            if self._feeds_noise:
                raise RunError(f"{place}: {error}, so nothing is revealed{first}.") from None
            yield session.close([], f"{error}, so nothing is revealed{first}")
            return
        tally = session.close(senders, "it broke off the secure sum")
        values = from_vector(torch.from_numpy(session.ring.decode(words)), session.like)
        for part, like in session.parts.items():
            sums = {name: values[f"{part}/{name}"] for name in like}
            tally.sums[part] = sums if self._feeds_noise else as_change(sums, like)
        loss, examples = values[_LOSS].tolist()
        tally.summed_loss = loss / examples if examples else None
        yield tally

    def aggregate(self, updates: Updates) -> Weights | None:
        return super().aggregate(updates.withholding("privacy.secure_sum", "losses"))

    def facts(self) -> dict[str, str]:
        return {"secure sum": f"{least_sites(self._threshold, self._cohort)} of {self._cohort} clients must stay"}

    def report(self, round: Round) -> Sequence[Exhibit]:
        text = (
            "Secure sum: of the replies in training, the server saw only each round's sum, and only if at least "
            f"{least_sites(self._threshold, self._cohort)} of a cohort of {self._cohort} stayed. That trusts the "
            "server to follow the protocol, and fewer clients than that to side with it. A sum alone is no guarantee "
            "of privacy: it tells of its terms, the more so when they are few. The code has had no outside audit."
        )
        return [*super().report(round), Note(text)]


class _Session:
    """The phases of one sum as exchanges."""

    def __init__(self, exchange: Exchange, dispatch: Dispatch) -> None:
        self._exchange, self._dispatch = exchange, dispatch
        self.parts = {name: tensors_of(declared.like) or {} for name, declared in exchange.expected.items()}
        self._is_double = any(tensor.dtype == torch.float64 for tensor in _named(self.parts).values())
        self.like, self.ring = _named(self.parts) | {_LOSS: torch.zeros(2)}, ring_for(self._is_double)
        self.shape = self.ring.limbs, sum(tensor.numel() for tensor in self.like.values())
        self.tally = Tally()

    def ask(self, phase: str, messages: dict[str, Message]) -> Iterator[tuple[str, Any]]:
        exchange = self._exchange
        if phase == ADVERTISE:
            weighted = [name for name, declared in exchange.expected.items() if declared.weighted]
            orders = {"shapes": shapes_digest(self.like), "weighted": weighted, "double": self._is_double}
            orders["sites"] = len(messages)
            asking = replace(with_orders(exchange, lambda _: {SECURE: orders}), expected={SECURE: Part()})
            self.tally.bytes_down -= exchange.bytes_down
        else:
            instructions = {site: {RESERVED: phase, SECURE: message} for site, message in messages.items()}
            like = torch.zeros((), dtype=torch.int64).expand(self.shape) if phase == MASK else None
            asking = Exchange("query", exchange.round, instructions, {SECURE: Part(like, opaque=phase == MASK)})
        self.tally.bytes_down += asking.bytes_down
        for tally in self._dispatch(asking):
            self.tally.bytes_up += tally.bytes_up
            self.tally.dropped |= tally.dropped
            self.tally.examples |= tally.examples if phase == ADVERTISE else {}
            for site, reason in tally.dropped.items():
                if reason.startswith(OUT_OF_RANGE):
                    raise Diverged(
                        f"round {exchange.round.number}: client {site}: {reason}. If training has diverged, lower "
                        "train.lr; else runtime.precision: float64 has a wider range."
                    )
            for site, reply in tally.each.get(SECURE, {}).items():
                yield site, reply.numpy().view(np.uint64) if phase == MASK else reply

    def close(self, senders: list[str], reason: str) -> Tally:
        """A site that was lost after it had sent its vector still counts."""
        tally, counted = self.tally, set(senders)
        tally.examples = {site: tally.examples[site] for site in senders}
        own = tally.dropped if senders else {}
        tally.dropped = {site: own.get(site, reason) for site in self._exchange.instructions if site not in counted}
        return tally


class Members:
    """The sites' half. A sum's secrets live only in this process's memory, so a site that restarts has dropped out."""

    def __init__(self, threshold: float) -> None:
        self._threshold = threshold
        self._members: dict[str, tuple[int, Member]] = {}

    def join(self, site: str, round: int, reply: Reply, orders: Parts) -> Reply | Failure:
        """`reply` holds the update in place of the trained weights. What goes back is only the keys."""
        parts = {name: tensors_of(part) or {} for name, part in reply.parts.items()}
        for name in parts.keys() & set(orders["weighted"]):
            parts[name] = {key: tensor.double() * reply.examples for key, tensor in parts[name].items()}
        loss = [0, 0] if reply.loss is None else [reply.loss * reply.examples, reply.examples]
        tensors = _named(parts) | {_LOSS: torch.tensor(loss, dtype=torch.float64)}
        if not all(parts.values()) or shapes_digest(tensors) != orders["shapes"]:
            return Failure("its parts have other names or shapes than the strategy expects")
        if not (vector := as_vector(tensors)).isfinite().all():
            return Failure("its reply holds NaN or infinity")
        try:
            words = ring_for(orders["double"]).encode(vector.numpy(), min(orders["sites"], MOST_SITES))
        except OutOfRange as error:
            return Failure(str(error))
        self._forget_all_but(round)
        self._members[site] = round, (member := Member(site, words, self._threshold))
        return Reply({SECURE: member.advertise()}, reply.examples)

    def answer(self, site: str, phase: str, message: Message) -> Parts:
        if site not in self._members:
            raise LookupError("the site has restarted, and has lost the keys of this secure sum")
        _, member = self._members[site]
        if phase == MASK:
            return {SECURE: torch.from_numpy(member.mask(message).view(np.int64))}
        return {SECURE: member.share(message) if phase == SHARE else self._members.pop(site)[1].unmask(message)}

    def release(self, sites: Iterable[str]) -> dict[str, tuple[int, Member]]:
        """For a simulation whose phases run in different processes. A real site never calls it."""
        return {site: self._members.pop(site) for site in sites if site in self._members}

    def adopt(self, members: dict[str, tuple[int, Member]]) -> None:
        if members:
            self._members |= members
            self._forget_all_but(max(round for round, _ in members.values()))

    def _forget_all_but(self, round: int) -> None:
        for other, (number, _) in self._members.copy().items():  # those of a simulation's dropouts
            if number != round:
                self._members.pop(other, None)

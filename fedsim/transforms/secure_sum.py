"""Secure aggregation of any request whose replies are summed.

A site does its work first and answers with its keys. The other three phases then follow at once, so few sites are lost.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fedsim.common.errors import Diverged, RunError
from fedsim.common.exhibits import Exhibit, Note
from fedsim.common.parts import (
    WEIGHTS,
    Parts,
    Weights,
    as_change,
    as_vector,
    clip_rows,
    from_vector,
    parameters_in,
    shapes_digest,
    tensors_of,
)
from fedsim.core.replies import Part, PartialAggregate, Reply, error_in_form
from fedsim.core.round import Op, Request, Round, Send, Updates
from fedsim.core.spec import MethodSpec
from fedsim.transforms.clipping import Clip
from fedsim.transforms.privacy import masking
from fedsim.transforms.privacy.masking import ADVERTISE, MASK, SHARE, Member, Message, least_sites
from fedsim.transforms.privacy.ring import DOUBLE, NARROW, OUT_OF_RANGE, OutOfRange, Ring
from fedsim.transforms.soundness import require_known, require_weights_sent
from fedsim.transforms.transform import OTHER_SCENARIO, BuiltIn, ClientContext, Refusal

SECURE = "secure-sum"
"""The one part of a reply, and the key of a site's orders."""
_LOSS = "loss"
"""Two more values: the loss times the examples, and the examples if there is a loss."""


def _named(parts: dict[str, Weights]) -> Weights:
    return {f"{part}/{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()}


def ring_for(is_double: bool) -> Ring:
    return DOUBLE if is_double else NARROW


class SecureSum(BuiltIn):
    """Hides each reply within the sum. The secrets live only in a site's memory, so a restarted site drops out."""

    name = SECURE
    ops = Op.TRAIN, Op.PERSONALISE, Op.QUERY

    def __init__(self, threshold: float, cohort: int, clip: Clip | None, buffers: Collection[str]) -> None:
        """With `clip`, the sum goes to client-level privacy. The sites then clip, and a failed sum must not be zero."""
        self._threshold, self._cohort, self._clip, self._buffers = threshold, cohort, clip, buffers
        self._invited = 0
        self._members: dict[str, tuple[int, Member]] = {}

    def check(self, spec: MethodSpec) -> None:
        require_known(spec, "sum")

    def select(self, round: Round, cohort: list[str]) -> list[str]:
        self._invited = min(len(cohort), self._cohort)
        return cohort

    def around(self, request: Request, send: Send) -> Iterator[PartialAggregate]:
        when = f"round {request.round.number}"
        if single := [name for name, declared in request.expected.items() if declared.read != "sum"]:
            raise RunError(f"{when}: the strategy reads each client's {single[0]!r}, which secure aggregation hides.")
        if WEIGHTS in request.expected:
            require_weights_sent(request, "privacy.secure_sum")
        session = _Session(request, send, self._clip.orders() if self._clip else {})
        invited = self._invited if request.op is Op.TRAIN else self._cohort  # or a query could single a few sites out
        threshold = least_sites(self._threshold, max(invited, len(request.instructions)))
        try:
            words, senders = masking.add_up(list(request.instructions), session.ask, session.shape, threshold)
        except masking.SumFailed as error:
            first = next((f". Client {name}: {why}" for name, why in session.replies.dropped.items()), "")
            if self._clip:
                raise RunError(f"{when}: {error}, so nothing is revealed{first}.") from None
            yield session.close([], f"{error}, so nothing is revealed{first}")
            return
        chunk = session.close(senders, "it dropped out during secure aggregation")
        values = from_vector(torch.from_numpy(session.ring.decode(words)), session.like)
        for part, like in session.parts.items():
            sums = {name: values[f"{part}/{name}"] for name in like}
            chunk.sums[part] = sums if self._clip else as_change(sums, like)
        loss, examples = values[_LOSS].tolist()
        chunk.summed_loss = loss / examples if examples else None
        yield chunk

    def on_server(self, updates: Updates) -> Updates:
        return updates.withholding("privacy.secure_sum", "losses")

    def on_client(self, reply: Reply, context: ClientContext, state: Parts) -> Reply:
        """The site keeps its vector for the later phases, and replies only with its public keys."""
        if error := error_in_form(reply):
            raise Refusal(error)
        if (orders := context.orders) is None:
            if reply.parts:
                raise Refusal(OTHER_SCENARIO)
            return replace(reply, loss=None)
        ring, parts = ring_for(orders["double"]), {name: tensors_of(part) or {} for name, part in reply.parts.items()}
        if update := context.update(reply):
            if self._clip:
                learnt, norm = parameters_in(update, self._buffers), self._clip.at_site(orders)
                parts |= self._clip.counts(as_vector(learnt), norm)
                update |= _clipped(learnt, norm, ring.rounding)
            parts[WEIGHTS] = update
        for name in parts.keys() & set(orders["weighted"]):
            parts[name] = {key: tensor.double() * reply.examples for key, tensor in parts[name].items()}
        loss = [0, 0] if reply.loss is None else [reply.loss * reply.examples, reply.examples]
        tensors = _named(parts) | {_LOSS: torch.tensor(loss, dtype=torch.float64)}
        if not all(parts.values()) or shapes_digest(tensors) != orders["shapes"]:
            raise Refusal("its parts have other names or shapes than the strategy expects")
        if not (vector := as_vector(tensors)).isfinite().all():
            raise Refusal("its reply holds NaN or infinity")
        try:
            words = ring.encode(vector.numpy(), min(orders["sites"], masking.MOST_SITES))
        except OutOfRange as error:
            raise Refusal(str(error)) from None
        member = Member(context.data.client, words, self._threshold)
        self.adopt({context.data.client: (context.data.round, member)})
        return Reply({SECURE: member.advertise()}, reply.examples)

    def answer(self, phase: str, message: Message, client: str) -> Any:
        if client not in self._members:
            raise LookupError("the site has restarted, and has lost its keys for this secure aggregation")
        _, member = self._members[client]
        if phase == MASK:
            return torch.from_numpy(member.mask(message).view(np.int64))
        return member.share(message) if phase == SHARE else self._members.pop(client)[1].unmask(message)

    def release(self, clients: Iterable[str]) -> dict[str, Any]:
        return {site: self._members.pop(site) for site in clients if site in self._members}

    def adopt(self, memory: dict[str, Any]) -> None:
        self._members.update(memory)
        latest = max((round for round, _ in memory.values()), default=0)
        for site, (round, _) in self._members.copy().items():  # those of a simulation's dropouts
            if round < latest:
                self._members.pop(site, None)

    def facts(self) -> dict[str, str]:
        return {
            "secure aggregation": f"{least_sites(self._threshold, self._cohort)} of {self._cohort} clients must stay"
        }

    def report(self, round: Round) -> Sequence[Exhibit]:
        text = (
            "Secure aggregation: the server saw only the sums of the training replies and query answers, and only if "
            f"at least {least_sites(self._threshold, self._cohort)} of a cohort of {self._cohort} stayed. This assumes "
            "that the server follows the protocol, and that fewer clients than that collude with it. A sum alone is "
            "no guarantee of privacy: it reveals something about its terms, especially when they are few. The code "
            "has had no outside audit."
        )
        return [Note(text)]


class _Session:
    """The phases of one sum as requests."""

    def __init__(self, request: Request, send: Send, orders: dict[str, Any]) -> None:
        """`orders` go to every site, beside the form of the sum."""
        self._request, self._send, self._orders = request, send, orders
        self.parts = {name: tensors_of(declared.like) or {} for name, declared in request.expected.items()}
        self._is_double = any(tensor.dtype == torch.float64 for tensor in _named(self.parts).values())
        self.like, self.ring = _named(self.parts) | {_LOSS: torch.zeros(2)}, ring_for(self._is_double)
        self.shape = self.ring.limbs, sum(tensor.numel() for tensor in self.like.values())
        self.replies = PartialAggregate()

    def ask(self, phase: str, messages: dict[str, Message]) -> Iterator[tuple[str, Any]]:
        request = self._request
        if phase == ADVERTISE:
            weighted = [name for name, declared in request.expected.items() if declared.weighted]
            orders = {"shapes": shapes_digest(self.like), "weighted": weighted, "double": self._is_double}
            orders |= {"sites": len(messages)} | self._orders
            asking = replace(request.with_orders(SECURE, lambda _: orders), expected={SECURE: Part()})
            self.replies.bytes_down -= request.bytes_down
        else:
            instructions = {site: {SECURE: message} for site, message in messages.items()}
            like = torch.zeros((), dtype=torch.int64).expand(self.shape) if phase == MASK else None
            asking = Request(
                Op.TRANSFORM, request.round, instructions, {SECURE: Part(like, opaque=phase == MASK)}, phase
            )
        self.replies.bytes_down += asking.bytes_down
        for chunk in self._send(asking):
            self.replies.bytes_up += chunk.bytes_up
            self.replies.dropped |= chunk.dropped
            self.replies.examples |= chunk.examples if phase == ADVERTISE else {}
            for site, reason in chunk.dropped.items():
                if reason.startswith(OUT_OF_RANGE):
                    raise Diverged(
                        f"round {request.round.number}: client {site}: {reason}. If training has diverged, lower "
                        "train.lr; else runtime.precision: float64 has a wider range."
                    )
            for site, reply in chunk.each.get(SECURE, {}).items():
                yield site, reply.numpy().view(np.uint64) if phase == MASK else reply

    def close(self, senders: list[str], reason: str) -> PartialAggregate:
        """A site that was lost after it had sent its vector still counts."""
        chunk, counted = self.replies, set(senders)
        chunk.examples = {site: chunk.examples[site] for site in senders}
        own = chunk.dropped if senders else {}
        chunk.dropped = {site: own.get(site, reason) for site in self._request.instructions if site not in counted}
        return chunk


def _clipped(update: Weights, clip: float, rounding: float) -> Weights:
    """Clip an update so that it is still within `clip` after the ring has rounded it."""
    vector = as_vector(update)
    return from_vector(clip_rows(vector, max(clip - math.sqrt(len(vector)) * rounding, 0)), update)

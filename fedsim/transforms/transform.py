"""The interface of a transform."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fedsim.common.exhibits import Cell, Exhibit
from fedsim.common.parts import WEIGHTS, Parts, Weights, apply_change, change_dtype, tensors_of
from fedsim.core.replies import Part, PartialAggregate, Reply
from fedsim.core.round import Op, Request, Round, Send, Updates
from fedsim.core.spec import MethodSpec
from fedsim.data.federated import ClientData

OTHER_SCENARIO = "the server's scenario has other privacy settings than this site's"


@dataclass
class ClientContext:
    """What a transform's client half knows of the request that the client is answering."""

    op: Op
    instruction: Parts
    """As it arrived. Read it; do not write into it."""
    data: ClientData
    seed: int
    """What the global generators follow while the client works."""
    orders: Any = None
    """What the server's half has sent by `request.with_orders`."""

    def update(self, reply: Reply) -> Weights:
        """The reply's weights minus those that the client was sent. It is empty for a reply without weights."""
        received, update = self.instruction.get(WEIGHTS, {}), {}
        for name, tensor in (tensors_of(reply.parts.get(WEIGHTS)) or {}).items():
            if name in received and tensor.shape != received[name].shape:
                raise Refusal(f"its tensor {name!r} has shape {tuple(tensor.shape)}, not {tuple(received[name].shape)}")
            dtype = change_dtype(tensor.dtype)
            update[name] = tensor.detach().to(dtype) - (received[name].to(dtype) if name in received else 0)
            if not update[name].isfinite().all():
                raise Refusal(f"its tensor {name!r} holds NaN or infinity")
        return update

    def with_update(self, reply: Reply, update: Weights) -> Reply:
        """The reply that has this update in place of its own."""
        if not update:
            return reply
        received = self.instruction.get(WEIGHTS, {})
        start = {name: received.get(name, torch.zeros_like(reply.parts[WEIGHTS][name])) for name in update}
        return replace(reply, parts=reply.parts | {WEIGHTS: reply.parts[WEIGHTS] | apply_change(start, update)})


class Refusal(Exception):
    """The client sends no reply. The message is the reason that the server records."""


class Transform:
    """Something that happens to requests and replies on their way, under any strategy. One object holds both halves.

    A reply passes a scenario's transforms in their order at the client, and in the reverse order at the server.
    Constructor arguments become YAML options, and the server's attributes are checkpointed.

    Example:
        class Halved(fedsim.Transform):
            def on_client(self, reply, context, state):
                return context.with_update(reply, {name: step / 2 for name, step in context.update(reply).items()})
    """

    name: str
    """Set by the framework for a user's own. It is the key of its orders."""
    ops: Collection[Op] = (Op.TRAIN, Op.QUERY)
    """The requests that it acts on."""

    def check(self, spec: MethodSpec) -> None:
        """Raise ValueError to refuse a method."""

    def on_client(self, reply: Reply, context: ClientContext, state: Parts) -> Reply:
        """What the client sends in place of its reply. `state` is this transform's own dict at this client."""
        return reply

    def around(self, request: Request, send: Send) -> Iterable[PartialAggregate]:
        """At the server: send the request, or others in its place, and give the replies chunk by chunk."""
        return send(request)

    def on_server(self, updates: Updates) -> Updates | None:
        """What the strategy reads in place of all the replies. None leaves the model as it is for this round."""
        return updates

    # What fewer transforms need.

    @property
    def state_key(self) -> str:
        """Where its dict lies in a client's state, of which the client itself sees the rest."""
        return f"fedsim {self.name}"

    def open(self, folder: Path, is_resumed: bool) -> None:
        """At the server, before the first round, with the run's folder."""

    def select(self, round: Round, cohort: list[str]) -> list[str]:
        """The clients that take part, given the strategy's choice."""
        return cohort

    def before_client(self, context: ClientContext) -> None:
        """It may replace the `data` and the `seed` that the client works with."""

    def answer(self, phase: str, message: Any, client: str) -> Any:
        """At a client: the answer to a request of `Op.TRANSFORM`, by which `around` runs a protocol of its own."""
        raise NotImplementedError

    def release(self, clients: Iterable[str]) -> dict[str, Any]:
        """Give up what it remembers of these clients between phases, for another process of a simulation to `adopt`."""
        return {}

    def adopt(self, memory: dict[str, Any]) -> None: ...

    def reply_bytes(self, round: Round, expected: dict[str, Part], size: int) -> int:
        """For the clock: what becomes of a training reply of this size."""
        return size

    def conclude(self, round: Round) -> None:
        """After the last round. What it records goes into the metrics."""

    def report(self, round: Round) -> Sequence[Exhibit]:
        return ()

    def describe(self, round: Round, client: str) -> dict[str, Cell]:
        """More columns for a client's row of clients.csv."""
        return {}

    def facts(self) -> dict[str, str]:
        """Lines for `fedsim check`."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps of the server's half."""
        return {name: value for name, value in vars(self).items() if name != "name"}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class BuiltIn(Transform):
    """One that the scenario makes again in full. What it has spent of a privacy budget is in a ledger."""

    ops: Collection[Op] = (Op.TRAIN,)

    def state_dict(self) -> dict[str, Any]:
        return {}


def send_through(transforms: Sequence[Transform], send: Send) -> Send:
    """The first transform is the nearest to the strategy, and the last is the nearest to the wire."""
    for transform in reversed(transforms):
        send = partial(_around, transform, send)
    return send


def _around(transform: Transform, send: Send, request: Request) -> Iterable[PartialAggregate]:
    return transform.around(request, send) if request.op in transform.ops and request.expected else send(request)


def client_halves(spec: MethodSpec, transforms: Sequence[Transform]) -> list[Transform]:
    """Those that act at a client. The others cost it nothing, and never travel to a worker."""
    return [each for each in transforms if spec.transform_hooks[each.name] & {"before_client", "on_client", "answer"}]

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

CLIENT_HOOKS = frozenset({"before_client", "on_client", "answer"})
OTHER_SCENARIO = "the server's scenario has other privacy settings than this site's"


@dataclass
class ClientContext:
    """What a transform knows, at a client, about the request that the client is answering.

    Attributes:
        op: The kind of request.
        instruction: The instruction as it arrived. Do not change it.
        data: The client's data.
        seed: The seed of the global random generators while the client works.
        orders: The JSON that this transform's server half sent with `request.with_orders`, or None.
    """

    op: Op
    instruction: Parts
    data: ClientData
    seed: int
    orders: Any = None

    def update(self, reply: Reply) -> Weights:
        """Return the client's update: the weights in its reply minus the weights that it received.

        Args:
            reply: The client's reply.

        Returns:
            The update by tensor name. It is empty if the reply has no weights.

        Raises:
            Refusal: If a tensor has changed shape, or holds NaN or infinity.
        """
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
        """Return a copy of the reply whose weights are the received weights plus another update.

        Args:
            reply: The client's reply.
            update: The new update. Tensors that it does not name stay as they are.

        Returns:
            The reply to send.
        """
        if not update:
            return reply
        received = self.instruction.get(WEIGHTS, {})
        start = {name: received.get(name, torch.zeros_like(reply.parts[WEIGHTS][name])) for name in update}
        return replace(reply, parts=reply.parts | {WEIGHTS: reply.parts[WEIGHTS] | apply_change(start, update)})


class Refusal(Exception):
    """Raise this in a transform at a client to send no reply. The server records the message as the reason."""


class Transform:
    """A step that acts on the requests and replies of any strategy, as privacy and compression do.

    One object holds the client half and the server half. Most transforms need only `on_client`, `around` or
    `on_server`. A reply passes the scenario's `transforms` in their listed order at the client, and in reverse order at
    the server. Constructor arguments become YAML options, and the attributes of the server half are checkpointed.

    Examples:
        >>> import fedsim
        >>> class Halved(fedsim.Transform):
        ...     def on_client(self, reply, context, state):
        ...         update = context.update(reply)
        ...         return context.with_update(reply, {name: step / 2 for name, step in update.items()})
    """

    name: str
    """The transform's unique name, which fedsim sets. Pass it to `request.with_orders`."""
    ops: Collection[Op] = (Op.TRAIN, Op.QUERY)
    """The kinds of request that the transform acts on."""

    def check(self, spec: MethodSpec) -> None:
        """Check, before the run, that the transform suits the method.

        Args:
            spec: The method's name and flags, and the parts that it expects in round 1.

        Raises:
            ValueError: To refuse the method. The message tells the user why.
        """

    def on_client(self, reply: Reply, context: ClientContext, state: Parts) -> Reply:
        """At a client: change the reply before it is sent.

        Args:
            reply: The client's reply, after the earlier transforms.
            context: The request that the client is answering.
            state: This transform's own dict at this client. Changes are kept if a training reply counts.

        Returns:
            The reply to send. Raise `Refusal` to send none.
        """
        return reply

    def around(self, request: Request, send: Send) -> Iterable[PartialAggregate]:
        """At the server: send a request, or other requests instead of it, and pass on the replies.

        Args:
            request: The request on its way to the clients.
            send: Sends a request, and yields the replies in chunks.

        Returns:
            The chunks of replies.
        """
        return send(request)

    def on_server(self, updates: Updates) -> Updates | None:
        """At the server: change the round's updates before the strategy aggregates them.

        Args:
            updates: All the replies that count.

        Returns:
            What the strategy reads, such as `updates.with_mean(change)`. None leaves the model unchanged this round.
        """
        return updates

    # What fewer transforms need.

    @property
    def state_key(self) -> str:
        """The key of this transform's dict in a client's state. The client's own hooks do not see that entry."""
        return f"fedsim {self.name}"

    def open(self, folder: Path, is_resumed: bool) -> None:
        """At the server: prepare any files before the first round.

        Args:
            folder: The run folder.
            is_resumed: Whether the run continues from a checkpoint.
        """

    def select(self, round: Round, cohort: list[str]) -> list[str]:
        """At the server: change which clients take part in a round.

        Args:
            round: The round.
            cohort: The clients that the strategy chose.

        Returns:
            The clients that take part.
        """
        return cohort

    def before_client(self, context: ClientContext) -> None:
        """At a client: act before the client does its work.

        Args:
            context: The request. You may replace its `data` and `seed`, which the client then uses.
        """

    def answer(self, phase: str, message: Any, client: str) -> Any:
        """At a client: answer an `Op.TRANSFORM` request, with which `around` can run a protocol of several phases.

        Args:
            phase: The request's topic.
            message: What the instruction holds under this transform's name.
            client: The client's name.

        Returns:
            The part to send back.
        """
        raise NotImplementedError

    def release(self, clients: Iterable[str]) -> dict[str, Any]:
        """Give up what the transform remembers about some clients between the phases of its protocol.

        A simulation calls this to move those clients to another process, which calls `adopt`.

        Args:
            clients: The clients' names.

        Returns:
            What was remembered, by client.
        """
        return {}

    def adopt(self, memory: dict[str, Any]) -> None:
        """Take over clients from another process of a simulation.

        Args:
            memory: What `release` returned in that process.
        """

    def reply_bytes(self, round: Round, expected: dict[str, Part], size: int) -> int:
        """Tell the simulated clock how large a training reply is after this transform.

        Args:
            round: The round.
            expected: The parts that the strategy expects.
            size: The reply's bytes before this transform.

        Returns:
            Its bytes afterwards.
        """
        return size

    def conclude(self, round: Round) -> None:
        """At the server: act after the last round.

        Args:
            round: The last round, with the final model. Values passed to `round.record` become metrics.
        """

    def report(self, round: Round) -> Sequence[Exhibit]:
        """Add notes, tables or charts to the report.

        Args:
            round: The last round, with the final model.

        Returns:
            The exhibits to add.
        """
        return ()

    def describe(self, round: Round, client: str) -> dict[str, Cell]:
        """Add columns to a client's row of clients.csv.

        Args:
            round: The round.
            client: The client's name.

        Returns:
            The cells, by column name.
        """
        return {}

    def facts(self) -> dict[str, str]:
        """Return the lines that `fedsim check` prints for this transform, as texts by label."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint keeps of the server half. By default, that is every attribute but `name`."""
        return {name: value for name, value in vars(self).items() if name != "name"}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the server half from a checkpoint.

        Args:
            state: What `state_dict` returned.
        """
        vars(self).update(state)


class BuiltIn(Transform):
    """A transform that the scenario rebuilds in full, so it needs no checkpoint. Spent privacy is in a ledger."""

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
    """Select the transforms that act at a client. The others are never sent to a worker."""
    return [each for each in transforms if spec.transform_hooks[each.name] & CLIENT_HOOKS]

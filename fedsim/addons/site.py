"""A site's half of the options. It follows the site's own scenario, and orders can only make it more careful."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from fedsim.addons.addon import parameters_in
from fedsim.addons.budget import Mechanism
from fedsim.addons.codecs import Codec
from fedsim.addons.compression import compress
from fedsim.addons.example_level import DP_SGD, SPENT, releases_of
from fedsim.addons.secure import SECURE, Members, ring_for
from fedsim.base.client import Client
from fedsim.data.rows import ClientData
from fedsim.exchange.messages import Failure, Reply, fault_in_form
from fedsim.parts import WEIGHTS, Parts, Weights, as_vector, change_dtype, from_vector, tensors_of
from fedsim.privacy.clipping import clip_rows
from fedsim.privacy.ledger import Ledger
from fedsim.randomness import SecretSeed
from fedsim.runtimes.conduct import RESERVED, conduct_of
from fedsim.scenario.schema import TrainSettings
from fedsim.training.private import SealedData, WithoutTrainingRows

_OTHER_SCENARIO = "the server's scenario has other privacy settings than this site's"


@dataclass
class Site:
    train: TrainSettings
    buffers: tuple[str, ...]
    dp_sgd: Mechanism | None = None
    members: Members | None = None
    clip: float | None = None
    """Of the update, where a secure sum keeps the server from clipping it."""
    codec: Codec | None = None
    has_feedback: bool = False
    ledger: Ledger | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # workers copy the client, and a later phase of a sum may reach any of them

    @property
    def obstacle(self) -> str | None:
        return "DP-SGD clips each row's own gradient" if self.dp_sgd else None

    @property
    def secret(self) -> SecretSeed | None:
        return self.dp_sgd.seed if self.dp_sgd and isinstance(self.dp_sgd.seed, SecretSeed) else None

    def outside_training(self, data: ClientData) -> ClientData:
        return WithoutTrainingRows(data) if self.dp_sgd else data

    def view(self, instruction: Parts, data: ClientData) -> ClientData:
        orders = instruction.get(RESERVED, {})
        if (DP_SGD in orders) != bool(self.dp_sgd):
            raise PermissionError(_OTHER_SCENARIO)
        if self.dp_sgd is None:
            return data
        noise, *charged = orders[DP_SGD]
        if charged != list(releases := releases_of(self.train, len(data.train))):
            raise PermissionError("the server counts other rows or steps than this site has, so epsilon would be wrong")
        mechanism = replace(self.dp_sgd, noise=max(self.dp_sgd.noise, noise))
        if self.ledger:
            # Its names are the noises used. Counting every round at the least of them is safe.
            least = replace(mechanism, noise=min([mechanism.noise, *map(float, self.ledger.rounds)]))
            if not least.affords(releases_of(self.train, len(data.train), self.ledger.rounds.total() + 1)):
                raise PermissionError(SPENT)
            self.ledger.charge([repr(mechanism.noise)])
        return SealedData(data, mechanism.clip, mechanism.noise, releases.steps, mechanism.source)

    def seal(self, reply: Reply, instruction: Parts, state: Parts, kept: Any, data: ClientData) -> Reply | Failure:
        if self.dp_sgd and isinstance(reply, Reply):
            reply = replace(reply, loss=None)  # it would tell of the rows that were drawn
        if fault := fault_in_form(reply):
            return Failure(fault)
        orders = instruction.get(RESERVED, {}).get(SECURE)
        if reply.parts and (orders is None) != (self.members is None):
            return Failure(_OTHER_SCENARIO)
        if kept:
            state[RESERVED] = kept
        if (self.codec or self.members) and (trained := tensors_of(reply.parts.get(WEIGHTS))):
            update = _update_of(trained, instruction.get(WEIGHTS, {}))
            if isinstance(update, Failure):
                return update
            if self.codec:
                update, left_out = compress(self.codec, update, self.buffers, kept or {}, data.rng("compression"))
                state |= {RESERVED: left_out} if self.has_feedback else {}
            elif self.clip:
                update |= _clipped(parameters_in(update, self.buffers), self.clip, ring_for(orders["double"]).rounding)
            reply = replace(reply, parts=reply.parts | {WEIGHTS: update})
        if self.members is None:
            return reply
        return self.members.join(data.client, data.round, reply, orders) if orders else replace(reply, loss=None)

    def answer(self, instruction: Parts, data: ClientData) -> Parts:
        if self.members is None:
            raise PermissionError(_OTHER_SCENARIO)
        return self.members.answer(data.client, instruction[RESERVED], instruction[SECURE])

    def release(self, clients: Iterable[str]) -> dict[str, Any]:
        return self.members.release(clients) if self.members else {}

    def adopt(self, memory: dict[str, Any]) -> None:
        if self.members:
            self.members.adopt(memory)


def keep_ledger(client: Client, path: Path) -> None:
    """Have a deployed site record its own spending in a file, and refuse to pass the budget whatever the server says.

    One file serves one site in one run. Without example-level privacy there is nothing to record.
    """
    if isinstance(site := conduct_of(client), Site) and site.dp_sgd:
        site.ledger = Ledger(path)


def _update_of(trained: Weights, received: Weights) -> Weights | Failure:
    update = {}
    for name, tensor in trained.items():
        if name in received and tensor.shape != received[name].shape:
            return Failure(f"its tensor {name!r} has shape {tuple(tensor.shape)}, not {tuple(received[name].shape)}")
        dtype = change_dtype(tensor.dtype)
        update[name] = tensor.detach().to(dtype) - (received[name].to(dtype) if name in received else 0)
        if not update[name].isfinite().all():
            return Failure(f"its tensor {name!r} holds NaN or infinity")
    return update


def _clipped(update: Weights, clip: float, rounding: float) -> Weights:
    """Short enough to be within `clip` after the ring has rounded it."""
    vector = as_vector(update)
    return from_vector(clip_rows(vector, max(clip - math.sqrt(len(vector)) * rounding, 0)), update)

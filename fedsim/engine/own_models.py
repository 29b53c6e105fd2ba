"""The digest of the models that the clients of a personalised method end with."""

from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsim.base.client import Client
from fedsim.engine.federation import Federation
from fedsim.errors import CODE_FAILURES
from fedsim.exchange.round import Round
from fedsim.parts import Parts, Weights, copy_parts, tensors_sha256
from fedsim.store.client_states import ClientStates


def personalised_sha256(federation: Federation, states: ClientStates, round: Round) -> str | None:
    """Of the global model and each client's own, one at a time. Real sites keep theirs, so a deployment has none."""
    if not federation.is_personalised or federation.partition.is_remote:
        return None
    digest, has_tensors = sha256(tensors_sha256(round.weights).encode()), bool(round.weights)
    with round.seeding("digest"):
        for name in round.clients:
            instruction = federation.strategy.instruct_evaluation(round, name)
            own = _own_model(federation.client, instruction, states.get(name).restore())
            digest.update(tensors_sha256(own).encode())
            has_tensors |= bool(own)
    return digest.hexdigest() if has_tensors else None


def _own_model(client: Client, instruction: Parts, state: Parts) -> Weights:
    """The weights that it is evaluated with or, where only its own code knows those, all the tensors that it has."""
    if client.model.names and not client.overrides("evaluate"):
        with suppress(*CODE_FAILURES):  # the evaluation has named such a client, and left it out
            return client.begin(copy_parts(instruction), state)
    return dict(_tensors_in({"instruction": instruction, "state": state}))


def _tensors_in(value: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor | np.ndarray):
        yield path, torch.as_tensor(value)
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors_in(item, f"{path}/{key}")

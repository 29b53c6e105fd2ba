"""Running a client's `begin`, `penalty` and `reply` on symbols, to learn the sums and multiples that they compute."""

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from fedsim.common.parts import WEIGHTS, Parts, Weights, as_part, copy_parts, map_tensors, tensors_of
from fedsim.core.client import Client, Trained, TrainJob
from fedsim.core.replies import Part, Reply, error_in
from fedsim.data.federated import ClientData
from fedsim.store.codec import Snapshot
from fedsim.training.quadratic import quadratic_penalties
from fedsim.training.symbols import Factors, Linear, added, refuse


@dataclass(frozen=True)
class Trace:
    """What the hooks compute. A key is an index into `given_tensors`, or a weight's name for its trained change."""

    start: dict[str, int]
    pulls: dict[str, float]
    slopes: dict[str, Factors]
    """The penalty's gradient at a tensor w is `pull * w + slope`."""
    sent: dict[str, dict[str, Factors]]
    """By part, then by tensor. The part `weights` holds changes."""
    outline: Any
    kept: list[Linear]
    """The new state, as in a `Snapshot`."""


def given_tensors(instruction: Parts) -> list[Tensor]:
    """Those of an instruction. The stored state's follow them."""
    return [tensor for part in instruction.values() for tensor in (tensors_of(part) or {}).values()]


def blank_like(tensor: Tensor) -> Tensor:
    """Zeros of its shape and dtype that take no memory."""
    return tensor.new_zeros(()).expand(tensor.shape)


def trace(
    client: Client, expected: dict[str, Part], sent: Parts, stored: Snapshot, steps: int, data: ClientData
) -> Trace:
    """Raises `OtherKind` if the hooks do anything else, or if their reply would be rejected."""
    blanks = list(map(blank_like, given_tensors(sent) + stored.tensors))  # so that a trace keeps no old state alive
    symbols = (Linear.of({index: 1.0}, blank) for index, blank in enumerate(blanks))
    instruction = {
        name: as_part({key: next(symbols) for key in tensors}) if (tensors := tensors_of(part)) else part
        for name, part in sent.items()
    }
    received = _factors_in(instruction.get(WEIGHTS))
    instruction, state = copy_parts(instruction), Snapshot(stored.outline, list(symbols)).restore()

    begun = _factors_in(client.begin(instruction, state))
    start = {name: cast(int, _only_key(factors)) for name, factors in begun.items()}
    weights = {name: blanks[index] for name, index in start.items()}
    if weights.keys() != set(client.model.names):
        refuse()
    (penalty,) = quadratic_penalties(client, [TrainJob(data, instruction, state, weights)]) or refuse()
    pulls = {name: one.pull for name, one in penalty.items()}
    slopes = {name: added(_factors_of(one.slope), _factors_of(one.anchor), -one.pull) for name, one in penalty.items()}

    trained: Weights = {name: Linear.of({**begun[name], name: 1.0}, blank) for name, blank in weights.items()}
    parts = client.reply(_Foreseen(trained, steps, client.train.lr_in(data.round)), instruction, state)
    replied = {name: _factors_in(part) for name, part in parts.items()}
    if WEIGHTS in replied:
        replied[WEIGHTS] = {name: added(factors, received[name], -1) for name, factors in replied[WEIGHTS].items()}
    _check_reply(parts, replied, expected)
    kept = Snapshot.of(state)
    if not all(isinstance(symbol, Linear) and can_be_summed(symbol) for symbol in kept.tensors):
        refuse()
    return Trace(start, pulls, slopes, replied, kept.outline, cast(list[Linear], kept.tensors))


def _only_key(factors: Factors) -> int | str:
    """The key of a symbol that stands for one tensor as it is."""
    return next(iter(factors)) if list(factors.values()) == [1.0] else refuse()


def can_be_summed(tensor: Tensor) -> bool:
    """Whether its dtype holds a sum of multiples well. A counter or half precision can only be sent as trained."""
    return tensor.dtype in (torch.float32, torch.float64)


class _Foreseen(Trained):
    """What is known before the training. The rest differs between clients that are otherwise alike."""

    loss = data = cast(Any, property(refuse))

    def __init__(self, weights: Weights, steps: int, lr: float) -> None:
        vars(self).update(weights=weights, steps=steps, lr=lr)


def _check_reply(parts: Parts, replied: dict[str, dict[str, Factors]], expected: dict[str, Part]) -> None:
    blanks = {name: map_tensors(lambda one: cast(Linear, one).like, _tensors_in(part)) for name, part in parts.items()}
    if error_in(Reply({name: as_part(part) for name, part in blanks.items()}, examples=1), expected):
        refuse()
    for part, declared in expected.items():
        for name, like in _tensors_in(declared.like).items():
            is_usable = can_be_summed(like) or (part == WEIGHTS and replied[part][name] == {name: 1.0})
            if declared.opaque or blanks[part][name].dtype != like.dtype or not is_usable:
                refuse()


def _tensors_in(part: object) -> Weights:
    return tensors_of(part) or refuse()


def _factors_of(symbol: Tensor | None) -> Factors:
    return {} if symbol is None else symbol.factors if isinstance(symbol, Linear) else refuse()


def _factors_in(part: object) -> dict[str, Factors]:
    return {name: _factors_of(symbol) for name, symbol in _tensors_in(part).items()}

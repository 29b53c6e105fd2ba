"""Instructions, replies, and the shape that a reply must have."""

import math
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any, Literal

from torch import Tensor

from fedsim.errors import brief
from fedsim.exchange.round import Round
from fedsim.parts import WEIGHTS, Parts, Weights, json_text, part_bytes, tensors_of

Task = Literal["train", "evaluate", "query"]
Reading = Literal["sum", "each"]

FIGURES, STATISTICS = "figures", "statistics"
"""The parts of a reply to an evaluation."""
SCORE_ONLY = "fedsim score"
"""Marks an evaluation of the global model itself, by a server that has no test rows."""
MEASURE = "fedsim measure"
"""Marks an evaluation that asks for the method's own figures."""
WITHHELD = "it has too few rows to send that"
"""The reason for a reply that a real site's disclosure floor kept back."""
MAX_JSON_DEPTH = 64
"""Copying or storing a much deeper part would pass Python's limit on recursion."""
_LARGEST_LOSS = 1e280
"""Times any count of examples, and added up over any cohort, it is still a float."""


@dataclass(frozen=True)
class Part:
    """A strategy's declaration of one part of the replies."""

    like: Tensor | Weights | None = None
    """A tensor or dict of tensors with the part's names and shapes. None declares JSON."""
    read: Reading = "each"
    """`sum` lets the replies be added up as they arrive and then forgotten."""
    weighted: bool = True
    """Whether a client counts in the sum by its examples, or once."""
    opaque: bool = False
    """Whether its tensors are an encoding, which is kept as it was sent and never added up."""

    def __post_init__(self) -> None:
        if self.read not in ("sum", "each"):
            raise ValueError(f"a part is read as 'sum' or 'each', not {self.read!r}")
        if self.like is not None and tensors_of(self.like) is None:
            raise TypeError("`like` must be a tensor, a dict of tensors, or None for JSON")
        if (self.like is None or self.opaque) and self.read == "sum":
            raise ValueError(f"{'an opaque' if self.opaque else 'a JSON'} part cannot be read as a sum")


def expected_figures(statistics: Weights | None) -> dict[str, Part]:
    """The parts of a reply to an evaluation."""
    return {FIGURES: Part()} | ({STATISTICS: Part(statistics, "sum", weighted=False)} if statistics else {})


@dataclass
class Reply:
    """What a client sends back. The part `weights` holds its trained weights."""

    parts: Parts
    examples: int
    loss: float | None = None


@dataclass(frozen=True)
class Failure:
    """Stands in for the reply of a client that gave none."""

    reason: str


@dataclass(frozen=True)
class Exchange:
    """One task for one cohort."""

    task: Task
    round: Round
    instructions: dict[str, Parts]
    expected: dict[str, Part]

    def received_by(self, client: str) -> Weights:
        """What a client's trained weights are measured against."""
        sent = tensors_of(self.instructions[client].get(WEIGHTS))
        return self.round.weights | sent if sent else self.round.weights

    @cached_property
    def bytes_down(self) -> int:
        sizes: dict[int, int] = {}  # a part that many clients share is measured once
        total = 0
        for instruction in self.instructions.values():
            for name, part in instruction.items():
                if id(part) not in sizes:
                    sizes[id(part)] = part_bytes(name, part)
                total += sizes[id(part)]
        return total


def fault_in_form(reply: object) -> str | None:
    """Why something is no reply, whatever the strategy expects."""
    if isinstance(reply, Failure):
        return reply.reason
    if not isinstance(reply, Reply) or not isinstance(reply.parts, dict):
        return f"it returned a {type(reply).__name__}, not a fedsim.Reply with a dict of parts"
    if not isinstance(reply.examples, Real) or not 1 <= reply.examples < 2**53 or reply.examples % 1:
        return f"its count of examples is {brief(reply.examples)}, not a whole number above 0"
    if reply.loss is not None and not (isinstance(reply.loss, Real) and abs(reply.loss) < math.inf):
        return f"its loss is {brief(reply.loss)}, not a finite number"
    if isinstance(reply.loss, int | float) and abs(reply.loss) > _LARGEST_LOSS:
        return f"its loss is {brief(reply.loss)}, which is too large to add up"
    return None


def fault_in(reply: Any, expected: dict[str, Part]) -> str | None:
    """Why a reply cannot count, short of looking at the values in its tensors."""
    if fault := fault_in_form(reply):
        return fault
    if reply.parts.keys() != expected.keys():
        return f"it sent the parts {brief(list(reply.parts))}, but the strategy expects {list(expected)}"
    faults = (_fault_in_part(name, reply.parts[name], declared) for name, declared in expected.items())
    return next(filter(None, faults), None)


def _fault_in_json(name: str, part: object) -> str | None:
    too_deep = f"its part {name!r} is nested more than {MAX_JSON_DEPTH} deep, which is the limit"
    try:
        text = json_text(name, part)
    except TypeError:
        return f"its part {name!r} is not finite JSON, as the strategy expects"
    except RecursionError:
        return too_deep
    if text.count("[") + text.count("{") <= MAX_JSON_DEPTH:  # most parts, however long, need no walk
        return None
    level: list[Any] = [part]
    for _ in range(MAX_JSON_DEPTH):
        items = (item for nest in level for item in (nest.values() if isinstance(nest, dict) else nest))
        level = [item for item in items if isinstance(item, (dict, list, tuple))]
    return too_deep if level else None


def _fault_in_part(name: str, part: object, declared: Part) -> str | None:
    wanted, found = tensors_of(declared.like), tensors_of(part)
    if wanted is None:
        return _fault_in_json(name, part)
    if found is None:
        return f"its part {name!r} is a {type(part).__name__}, but the strategy expects tensors"
    if found.keys() != wanted.keys():
        return f"its part {name!r} and the strategy's differ in {brief(sorted(map(str, found.keys() ^ wanted.keys())))}"
    for key, tensor in found.items():
        if tensor.shape != wanted[key].shape:
            return f"its tensor {key or name!r} has shape {tuple(tensor.shape)}, not {tuple(wanted[key].shape)}"
        is_other_type = tensor.is_floating_point() > wanted[key].is_floating_point() or (
            declared.opaque and tensor.dtype != wanted[key].dtype
        )
        if tensor.is_complex() or tensor.is_sparse or is_other_type:
            return f"its tensor {key or name!r} is not a dense one of {wanted[key].dtype}"
    return None

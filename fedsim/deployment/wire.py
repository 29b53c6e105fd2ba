"""What the server and a site say to each other: a head of JSON, and a block of bytes for each large part."""

import json
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar

import safetensors.torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from safetensors import SafetensorError

from fedsim.common.parts import Parts, as_part, json_text, map_tensors, own, tensors_of
from fedsim.core.replies import WITHHELD
from fedsim.core.round import Header
from fedsim.data.federated_statistics import Summaries
from fedsim.data.preprocessor import Preprocessor, TrainingDefaults
from fedsim.deployment.transport.envelopes import Envelope
from fedsim.transforms.privacy.ring import OUT_OF_RANGE

SUMMARISE, ADD_UP, FINISH, END, FAIL = "summarise", "add up", "finish", "end", "fail"
"""The tasks beside those of a request."""
TERMS, _INSTRUCTION = "terms", "instruction/"
"""The terms travel beside every instruction, so that a site can prepare its rows whenever it was started."""

Token = Annotated[str, Field(pattern=r"^[0-9a-f-]{0,64}$")]
"""A name that the server chooses, and that is safe as a file's."""
Count = Annotated[int, Field(ge=0, lt=2**40)]
ErrorCode = Literal[
    "failed", "diverged", "unfit", "mismatch", "lost", "limit", "range", "withheld", "unlisted", "differs",
    "refused", "crashed", "unusable",
]  # fmt: skip
ERRORS: dict[ErrorCode, str] = {
    "failed": "its work failed, and only the site's own output says why",
    "diverged": "its loss is not a finite number",
    "unfit": "its data does not fit, and only the site's own output says why",
    "mismatch": "it has another version of fedsim, or another scenario or code in its kit",
    "lost": "it has lost its state, or its data has changed",
    "limit": "its privacy budget is spent",
    "range": OUT_OF_RANGE,
    "withheld": WITHHELD,
    "differs": "it writes a column in other units or codes than the rest, and the site's own output names it",
    "unlisted": "it has a label that no site may name, unless the scenario lists it in data.classes",
    "unusable": "the scenario's method, model or code fails there, and only the site's own output says why",
    "refused": "it declines to take part for now, and the site's own output says why",
    "crashed": "its process for this study has ended, and only the site's own output says why",
}
"""All that a site can say of a failure. An exception's text might quote a row."""
STOPPING: tuple[ErrorCode, ...] = ("unfit", "mismatch", "lost", "unlisted", "differs", "refused", "crashed", "unusable")
"""After these a site does no more for the run until its operator has corrected the error."""
_INLINE_BYTES = 2048


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Order(_Strict):
    """The head of an instruction."""

    task: str
    version: str
    fingerprint: str
    nonce: Token
    """Makes the message's name unguessable, and names the state that the work leaves."""
    round: Count = 0
    state: Token = ""
    """The state to start from."""
    committed: Token = ""
    """The state that the server's checkpoint names. Any but these two will never be asked for again."""
    op: str = ""
    """The operation. Together with `topic` and `orders` it makes the request's `Header`."""
    topic: str = ""
    orders: dict[str, Any] = {}


def fields_of(header: Header) -> dict[str, Any]:
    return {"op": header.op.value, "topic": header.topic, "orders": dict(header.orders)}


def enclose(terms: dict[str, Any], instruction: Parts) -> Parts:
    return {TERMS: terms} | {_INSTRUCTION + name: part for name, part in instruction.items()}


def instruction_in(parts: Parts) -> Parts:
    return {name.removeprefix(_INSTRUCTION): part for name, part in parts.items() if name != TERMS}


class Receipt(_Strict):
    """The head of a reply."""

    error: ErrorCode | None = None
    examples: int = 1
    loss: float | None = None
    state: Literal["unchanged", "empty", "new"] = "unchanged"


class Terms(BaseModel):
    run: Token
    sites: list[str]
    joined: list[str] = []
    """The sites that came after the run began. Their rows are not in the totals."""
    totals: Summaries = Summaries()
    earlier: Preprocessor | None = None
    """The preprocessing of a run in stored format 1, whose totals had no disclosure floor. No site adds to them."""


class Facts(BaseModel):
    """What a site says once its rows are prepared."""

    preparation: Preprocessor
    rows: tuple[Annotated[int, Field(gt=0, lt=2**40)], Count, Count]
    """The numbers of training, validation and test rows. The last two are 0 if they are under the site's floor."""
    is_integer: bool
    resolved: dict[str, str | bool | int | float | None]
    """The keys of `data` that the rows decided."""
    defaults: TrainingDefaults | None = None
    """They follow from the totals, so every site has the same."""


class Progress(BaseModel):
    """A site's answer in one pass of the agreement: its shares, or at last its facts."""

    process: Token
    """Another one means that the site has restarted, perhaps with other rows."""
    shares: Summaries = Summaries()
    """Under secure aggregation, all their numbers are zero."""
    facts: Facts | None = None


Head = TypeVar("Head", Order, Receipt)


class Opened(NamedTuple, Generic[Head]):
    head: Head
    parts: Parts


class _Cover(_Strict):
    head: dict[str, Any]
    parts: dict[str, tuple[Literal["inline", "json", "tensors"], Any]]


def seal(head: Order | Receipt, parts: Parts, known: dict[int, bytes] | None = None) -> Envelope:
    """`known` remembers blocks by the identity of their parts, so that a shared part is encoded once."""
    known, outline, blocks = {} if known is None else known, {}, {}
    for name, part in parts.items():
        tensors = tensors_of(part)
        if id(part) not in known:
            numbered = tensors and {
                str(index): tensor for index, tensor in enumerate(map_tensors(own, tensors).values())
            }
            known[id(part)] = safetensors.torch.save(numbered) if numbered else json_text(name, part).encode()
        if tensors is None and len(known[id(part)]) <= _INLINE_BYTES:
            outline[name] = ("inline", part)
        else:
            outline[name] = ("tensors", list(tensors)) if tensors else ("json", None)
            blocks[name] = known[id(part)]
    return Envelope(json.dumps({"head": head.model_dump(), "parts": outline}).encode(), blocks)


def head_of(envelope: Envelope) -> Order:
    """Read an order without its parts. Raises ValueError for anything but an order."""
    return Order.model_validate(_Cover.model_validate_json(envelope.head).head)


def unseal(kind: type[Head], envelope: Envelope) -> Opened[Head]:
    """Raises ValueError for anything that `seal` did not make."""
    try:
        cover, parts = _Cover.model_validate_json(envelope.head), {}
        for name, (form, content) in cover.parts.items():
            if form == "tensors":
                numbered = safetensors.torch.load(envelope.blocks[name])
                parts[name] = as_part({str(key): numbered[str(index)] for index, key in enumerate(content)})
            else:
                parts[name] = content if form == "inline" else json.loads(envelope.blocks[name])
        return Opened(kind.model_validate(cover.head), parts)
    except (ValidationError, ValueError, TypeError, KeyError, RuntimeError, SafetensorError) as error:
        raise ValueError(f"it is malformed ({type(error).__name__})") from error

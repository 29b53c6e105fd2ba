"""Named blocks of bytes as one Flower message. A large block travels as Flower objects, each named by its hash."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.app.message.arraychunk import ArrayChunk
from flwr.proto.message_pb2 import ObjectTree
from flwr.supercore.inflatable.inflatable_object import get_object_body

from fedsim.core.flower.internals import set_message_id

Keys = Callable[[], Mapping[bytes, str]]
"""The site of each public key that is admitted at this moment."""
PIECE_BYTES = 2 * 1024**2
"""A broken connection costs at most this much."""
_SMALL_BYTES, _ENCLOSED_BYTES = 32 * 1024, 1024**2

Pieces = dict[str, ArrayChunk]


class Envelope(NamedTuple):
    head: bytes
    blocks: Mapping[str, bytes]


class Link(Protocol):
    """What a server needs of its connections. `SuperLink` says what each method does."""

    def post(self, envelopes: Mapping[str, Envelope], reply_limit: float) -> None: ...
    def wait(self, sites: list[str], seconds: float) -> list[str]: ...
    def take(self, site: str) -> Envelope: ...
    def withdraw(self, site: str) -> None: ...
    def silence(self, site: str) -> float | None: ...
    def is_working(self, site: str) -> bool: ...


class Parcel(NamedTuple):
    message: Message
    pieces: Pieces

    @property
    def tree(self) -> ObjectTree:
        children = [ObjectTree(object_id=name) for name in self.pieces]
        return ObjectTree(object_id=self.message.metadata.message_id, children=children)


def cut_up(envelope: Envelope, known: dict[int, list[tuple[str, ArrayChunk]]]) -> tuple[RecordDict, Pieces]:
    """`known` remembers blocks by their identity, so that one which many envelopes share is hashed once."""
    blocks, pieces, room = ConfigRecord(), Pieces(), _ENCLOSED_BYTES
    for name, block in envelope.blocks.items():
        if len(block) <= min(_SMALL_BYTES, room):  # a request of its own would cost more than it does
            blocks[name], room = block, room - len(block)
            continue
        if id(block) not in known:
            view = memoryview(block)
            chunks = (ArrayChunk(view[start : start + PIECE_BYTES]) for start in range(0, len(view), PIECE_BYTES))
            known[id(block)] = [(chunk.object_id, chunk) for chunk in chunks]
        blocks[name] = [piece for piece, _ in known[id(block)]]
        pieces.update(known[id(block)])
    return RecordDict({"head": ConfigRecord({"head": envelope.head}), "blocks": blocks}), pieces


def addressed(message: Message, pieces: Pieces) -> Parcel:
    set_message_id(message, message.object_id)
    return Parcel(message, pieces)


def put_together(message: Message, pieces: Mapping[str, bytes], limit: float) -> Envelope:
    """Raises ValueError for anything but an envelope of at most about `limit` bytes."""
    try:
        head, listed = message.content.config_records["head"]["head"], message.content.config_records["blocks"]
        named = {name: list(map(str, block)) for name, block in listed.items() if isinstance(block, list)}
        # A block may list one piece many times, so the bytes that arrived say nothing of its size.
        if not isinstance(head, bytes) or sum(len(pieces[piece]) for own in named.values() for piece in own) > limit:
            raise ValueError
        blocks = {
            name: b"".join(get_object_body(pieces[piece], ArrayChunk) for piece in own) for name, own in named.items()
        }
    except (ValueError, KeyError) as error:
        raise ValueError("it is too large, or not a fedsim message") from error
    return Envelope(head, blocks | {name: block for name, block in listed.items() if isinstance(block, bytes)})

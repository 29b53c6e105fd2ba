"""Named blocks of bytes as one Flower message. Flower cuts it into objects, each named by its hash."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.common.constant import FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE
from flwr.proto.message_pb2 import ObjectTree
from flwr.supercore.inflatable import inflatable_object as objects
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents

from fedsim.flower.private import set_message_id

PIECE_BYTES: int = FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE


class Letter(NamedTuple):
    head: bytes
    blocks: Mapping[str, bytes]


class Parcel(NamedTuple):
    message: Message
    tree: ObjectTree
    pieces: dict[str, objects.InflatableObject]


def content_of(letter: Letter, arrays: dict[int, Array]) -> RecordDict:
    """`arrays` remembers blocks by their identity, so that one which many letters share is hashed once."""
    for block in letter.blocks.values():
        if id(block) not in arrays:
            arrays[id(block)] = Array("uint8", (len(block),), "bytes", block)
    blocks = ArrayRecord({name: arrays[id(block)] for name, block in letter.blocks.items()})
    return RecordDict({"head": ConfigRecord({"head": letter.head}), "blocks": blocks})


def cut_up(message: Message) -> Parcel:
    with objects.no_object_id_recompute():
        set_message_id(message, message.object_id)
        return Parcel(message, objects.get_object_tree(message), objects.get_all_nested_objects(message))


def piece_names(tree: ObjectTree) -> list[str]:
    return list(dict.fromkeys(node.object_id for node in objects.iterate_object_tree(tree)))


def put_together(name: str, pieces: dict[str, bytes], limit: float) -> Letter:
    """Raises ValueError for anything but a letter of at most about `limit` bytes."""
    try:
        # An array may list one piece many times, so its size is known only from that list.
        arrays = (piece for piece in pieces.values() if objects.get_object_type_from_object_content(piece) == "Array")
        listed = (json.loads(objects.get_object_body(piece, Array))["arraychunk_ids"] for piece in arrays)
        if sum(max(len(chunks) - 1, 0) for chunks in listed) * PIECE_BYTES > limit:
            raise ValueError("it is too large")
        message = inflate_object_from_contents(name, dict(pieces))
        assert isinstance(message, Message)
        head, blocks = message.content.config_records["head"]["head"], message.content.array_records["blocks"]
        assert isinstance(head, bytes)
        return Letter(head, {key: array.data for key, array in blocks.items()})
    except Exception as error:  # Flower's parser has no fixed set of errors
        raise ValueError(f"it is no message of fedsim's ({type(error).__name__})") from error

"""Parts and replies as Flower records.

The layout follows Flower's own strategies (`arrays`, `config`, `metrics` with `num-examples`), so that a
fedsim strategy can drive an ordinary ClientApp.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from torch import Tensor

from fedsim.common.errors import describe
from fedsim.common.parts import WEIGHTS, Parts, Weights, as_part, json_text, tensors_of
from fedsim.core.replies import Failure, Reply
from fedsim.core.round import Request

ROUND = "server-round"
EXAMPLES = "num-examples"
LOSS = "train_loss"
_TENSOR_PART = "part:"
_JSON_PARTS = "json-parts"


def to_record(tensors: Weights) -> ArrayRecord:
    return ArrayRecord({name: _to_array(tensor) for name, tensor in tensors.items()})


def from_record(record: ArrayRecord) -> Weights:
    return {name: _from_array(array) for name, array in record.items()}


def _to_array(tensor: Tensor) -> Array:
    if tensor.dtype != torch.bfloat16:
        return Array(tensor.detach().numpy())
    bits = Array(tensor.detach().view(torch.int16).numpy())  # numpy has no bfloat16
    return Array("bfloat16", bits.shape, bits.stype, bits.data)


def _from_array(array: Array) -> Tensor:
    tensor = torch.from_numpy(array.numpy())
    if array.dtype != "bfloat16":
        return tensor
    if tensor.dtype != torch.int16:
        raise ValueError(f"an array is marked as bfloat16, but holds {tensor.dtype}")
    return tensor.view(torch.bfloat16)


def encode_parts(parts: Parts, encoded: dict[int, ArrayRecord] | None = None) -> RecordDict:
    """`encoded` remembers records by the identity of their parts, so that a shared part is encoded once."""
    encoded = {} if encoded is None else encoded
    content, config, texts = RecordDict(), ConfigRecord(), ConfigRecord()
    for name, part in parts.items():
        if tensors := tensors_of(part):
            if id(part) not in encoded:
                encoded[id(part)] = to_record(tensors)
            content["arrays" if name == WEIGHTS else _TENSOR_PART + name] = encoded[id(part)]
        elif type(part) in (bool, int, float, str):
            config[name] = part
        else:
            texts[name] = json_text(name, part)
    content["config"] = config
    if texts:
        content[_JSON_PARTS] = texts
    return content


def decode_parts(content: RecordDict) -> Parts:
    """The inverse of `encode_parts`. A record of arrays under any other name is taken as the weights."""
    parts: Parts = {}
    for name, arrays in content.array_records.items():
        part = name.removeprefix(_TENSOR_PART) if name.startswith(_TENSOR_PART) else WEIGHTS
        if part in parts:
            raise ValueError("it holds several ArrayRecords that could be the weights")
        parts[part] = as_part(from_record(arrays))
    for name, config in content.config_records.items():
        parts |= {key: json.loads(str(value)) if name == _JSON_PARTS else value for key, value in config.items()}
    parts.pop(ROUND, None)
    return parts


def encode_instructions(
    request: Request, nodes: Mapping[str, int], config: Mapping[str, Any] | None = None
) -> list[Message]:
    """The messages for the clients in `nodes`. `config` adds to each message's ConfigRecord."""
    encoded: dict[int, ArrayRecord] = {}
    messages = []
    for client, node in nodes.items():
        content = encode_parts(request.instructions[client], encoded)
        content.config_records["config"].update({**(config or {}), ROUND: request.round.number})
        messages.append(Message(content, node, request.op.kind, group_id=str(request.round.number)))
    return messages


def round_of(instruction: Message) -> int:
    return int(str(instruction.content.config_records["config"][ROUND]))


def encode_reply(reply: Reply) -> RecordDict:
    content = encode_parts(reply.parts)
    content["metrics"] = MetricRecord({EXAMPLES: int(reply.examples)})
    if reply.loss is not None:
        content.metric_records["metrics"][LOSS] = float(reply.loss)
    return content


def metrics_of(content: RecordDict) -> dict[str, Any]:
    return {name: value for record in content.metric_records.values() for name, value in record.items()}


def decode_replies(replies: Iterable[Message], nodes: Mapping[str, int]) -> dict[str, Reply | Failure]:
    """Each asked client's reply, in the order of `nodes` whatever the order of arrival."""
    by_node = {reply.metadata.src_node_id: reply for reply in replies}
    return {client: _decode_reply(by_node.get(node)) for client, node in nodes.items()}


def _decode_reply(message: Message | None) -> Reply | Failure:
    if message is None:
        return Failure("it did not reply")
    if message.has_error():
        return Failure(message.error.reason or f"it failed with Flower's code {message.error.code}")
    metrics = metrics_of(message.content)
    if EXAMPLES not in metrics:
        return Failure(f"its reply has no MetricRecord with {EXAMPLES!r}")
    try:
        return Reply(decode_parts(message.content), metrics[EXAMPLES], metrics.get(LOSS))
    except Exception as error:  # numpy passes on the errors of Python's parser, of zipfile and of the allocator
        return Failure(f"its reply cannot be read: {describe(error)}")

"""The names that Flower does not publish, and that its messages need. Check them when changing Flower's version."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common import Code, EvaluateIns, FitIns, FitRes, parameters_to_ndarrays, serde
from flwr.compat.common import recorddict_compat as compat
from flwr.proto import recorddict_pb2
from flwr.supercore.run import Run as Run
from flwr.supercore.task_identity import TaskIdentity

SERVER_NODE = 1
RUN_ID = 1


@contextmanager
def server_identity(run_id: int = RUN_ID) -> Iterator[None]:
    """Let `Message(...)` work outside Flower's own programs. An identity that Flower has set is left alone."""
    if TaskIdentity._run_id is not None:
        yield
        return
    TaskIdentity.run_id, TaskIdentity.task_id, TaskIdentity.node_id = run_id, 1, SERVER_NODE
    try:
        yield
    finally:
        TaskIdentity._run_id = TaskIdentity._task_id = TaskIdentity._node_id = None


def set_message_id(message: Message, message_id: str) -> None:
    vars(message.metadata)["_message_id"] = message_id


def bytes_of(records: RecordDict) -> bytes:
    return bytes(serde.recorddict_to_proto(records).SerializeToString())


def records_from(content: bytes) -> RecordDict:
    return serde.recorddict_from_proto(recorddict_pb2.RecordDict.FromString(content))


def call_app(app: ClientApp, message: Message, context: Context) -> RecordDict | None:
    """The content of its reply, or None if it has no handler for the message. Both are as in the message API, also
    for an app that is made from a `client_fn`."""
    kind = message.metadata.message_type
    if not app._call and f"{kind}.default" not in app._registered_funcs:
        return None
    if app._call:
        parameters = compat.arrayrecord_to_parameters(message.content.array_records["arrays"], keep_input=True)
        config = dict[str, Any](message.content.config_records["config"])
        if kind == "train":
            message.content = compat.fitins_to_recorddict(FitIns(parameters, config), keep_input=True)
        else:
            message.content = compat.evaluateins_to_recorddict(EvaluateIns(parameters, config), keep_input=True)
    reply = app(message, context)
    if reply.has_error():
        raise RuntimeError(reply.error.reason or f"the app failed with Flower's code {reply.error.code}")
    return _from_client_fn(kind, reply.content) if app._call else reply.content


def _from_client_fn(kind: str, content: RecordDict) -> RecordDict | None:
    result = (
        compat.recorddict_to_fitres(content, True) if kind == "train" else compat.recorddict_to_evaluateres(content)
    )
    if result.status.code != Code.OK:
        return None
    metrics = {name: value for name, value in result.metrics.items() if type(value) in (int, float)}
    records = RecordDict()
    if isinstance(result, FitRes):
        records["arrays"] = ArrayRecord(parameters_to_ndarrays(result.parameters))
    else:
        metrics["loss"] = result.loss
    records["metrics"] = MetricRecord(dict[str, Any](metrics, **{"num-examples": result.num_examples}))
    return records

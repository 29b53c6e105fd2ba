"""The names that Flower does not publish, and that its messages need. Check them when changing Flower's version."""

from collections.abc import Iterator
from contextlib import contextmanager

from flwr.app import Message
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

"""A Flower Grid whose nodes live in this process."""

import copy
import itertools
from collections.abc import Callable, Iterable, Sequence

from flwr.app import Context, Error, Message, RecordDict, UserConfig
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from fedsim.common.errors import CODE_FAILURES, describe
from fedsim.core.flower import internals

FIRST_NODE = internals.SERVER_NODE + 1
CLIENT_APP_RAISED = 2  # Flower's error code


def node_ids(count: int) -> range:
    return range(FIRST_NODE, FIRST_NODE + count)


class InProcessGrid(Grid):
    """Hands each message to `handle` when its reply is pulled."""

    def __init__(self, nodes: Sequence[int], handle: Callable[[Message], Message]) -> None:
        self._nodes = nodes
        self._handle = handle
        self._run = internals.Run.create_empty(internals.RUN_ID)
        self._waiting: dict[str, Message] = {}
        self._ids = itertools.count(1)

    def set_run(self, run: internals.Run) -> None:
        self._run = run

    @property
    def run(self) -> internals.Run:
        return self._run

    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> list[int]:
        return list(self._nodes)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        for message in messages:
            ids.append(str(next(self._ids)))
            internals.set_message_id(message, ids[-1])
            # Strategies give many nodes one RecordDict; without a copy, one client's edit would reach the next.
            self._waiting[ids[-1]] = copy.deepcopy(message)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self._answer(self._waiting.pop(key)) for key in message_ids if key in self._waiting]

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        return self.pull_messages(self.push_messages(messages))

    def _answer(self, message: Message) -> Message:
        try:
            return self._handle(message)
        except CODE_FAILURES as error:
            return Message(Error(CLIENT_APP_RAISED, describe(error)), reply_to=message)


def grid_of(client: ClientApp, nodes: int, config: UserConfig | None = None) -> InProcessGrid:
    """Each node has a `partition-id`, as in Flower's simulation."""
    contexts: dict[int, Context] = {}

    def handle(message: Message) -> Message:
        node = message.metadata.dst_node_id
        if node not in contexts:
            node_config: UserConfig = {"partition-id": node - FIRST_NODE, "num-partitions": nodes}
            contexts[node] = Context(internals.RUN_ID, node, node_config, RecordDict(), config or {})
        return client(message, contexts[node])

    return InProcessGrid(node_ids(nodes), handle)


def run_apps(server: ServerApp, client: ClientApp, nodes: int, run_config: UserConfig | None = None) -> None:
    """Run a Flower ServerApp and ClientApp in this process, with no network.

    Args:
        server: The ServerApp.
        client: The ClientApp. Each node finds `partition-id` and `num-partitions` in its `node_config`.
        nodes: How many nodes run the ClientApp.
        run_config: What both apps find in `context.run_config`.
    """
    with internals.server_identity():
        context = Context(internals.RUN_ID, internals.SERVER_NODE, {}, RecordDict(), run_config or {})
        server(grid_of(client, nodes, run_config), context)

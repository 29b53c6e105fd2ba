"""The `flower` runtime: the clients as a ClientApp, and Flower's messages on the way to it and back."""

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager

from flwr.app import ConfigRecord, Context, Error, Message
from flwr.clientapp import ClientApp

from fedsim.common.randomness import keyed_globals
from fedsim.core.flower import internals, records
from fedsim.core.flower.grid import CLIENT_APP_RAISED, FIRST_NODE, grid_of
from fedsim.core.replies import PartialAggregate, Reply, error_in_form
from fedsim.core.round import Header, Op, Request
from fedsim.runtimes.simulation import Simulation

_HEADER = "fedsim header"


class FlowerRuntime(Simulation):
    def workers_started(self) -> AbstractContextManager[object]:
        app = ClientApp()
        for register in (app.train, app.evaluate, app.query):
            register()(self._answer)
        self._grid = grid_of(app, len(self.worker.data.clients))
        return internals.server_identity()

    def send(self, request: Request) -> Iterator[PartialAggregate]:
        data = self.worker.data
        for chunk in data.chunks(request.instructions, self.worker.plan.chunk):
            nodes = {client: FIRST_NODE + data.clients.numbers[client] for client in chunk}
            messages = records.encode_instructions(request, nodes)
            for client, message in zip(chunk, messages, strict=True):
                message.content[_HEADER] = ConfigRecord({_HEADER: json.dumps(request.header(client))})
            yield request.aggregate(records.decode_replies(self._grid.send_and_receive(messages), nodes))

    def _answer(self, message: Message, context: Context) -> Message:
        name = self.worker.data.clients[int(context.node_config["partition-id"])]
        op, *rest = json.loads(str(message.content.config_records[_HEADER][_HEADER]))
        del message.content[_HEADER]
        header, data = Header(Op(op), *rest), self.worker.data.data_of(name, records.round_of(message))
        data.step_limit = header.step_limit
        instruction = records.decode_parts(message.content)
        reply, state = self.worker.answer(header, instruction, self.states.get(name), data, keyed_globals)
        if error := error_in_form(reply):
            return Message(Error(CLIENT_APP_RAISED, error), reply_to=message)
        assert isinstance(reply, Reply)
        self.states.propose({} if state is None else {name: state})
        return Message(records.encode_reply(reply), reply_to=message)

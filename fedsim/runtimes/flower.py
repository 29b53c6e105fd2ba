"""The `flower` runtime: the round loop as a ServerApp, the clients as a ClientApp, and Flower's messages between."""

from collections.abc import Callable, Iterator
from functools import partial

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from fedsim.exchange.messages import Exchange, Reply, Task, fault_in_form
from fedsim.exchange.tally import Tally, tally_replies
from fedsim.flower import records
from fedsim.flower.grid import CLIENT_APP_RAISED, node_ids, run_apps
from fedsim.randomness import keyed_globals
from fedsim.runtimes.sites import Dispatch, Sites, perform


def host(sites: Sites, loop: Callable[[Dispatch], None]) -> None:
    run_apps(server_app(sites, loop), client_app(sites), nodes=len(sites.partition.clients))


def server_app(sites: Sites, loop: Callable[[Dispatch], None]) -> ServerApp:
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        loop(partial(_dispatch, sites, grid))

    return app


def _dispatch(sites: Sites, grid: Grid, exchange: Exchange) -> Iterator[Tally]:
    clients = sites.partition.clients
    ids = node_ids(len(clients))
    for chunk in sites.chunks(exchange):
        nodes = {client: ids[clients.numbers[client]] for client in chunk}
        replies = grid.send_and_receive(records.encode_instructions(exchange, nodes))
        yield tally_replies(records.decode_replies(replies, nodes), exchange)


def client_app(sites: Sites) -> ClientApp:
    app = ClientApp()

    def answer(task: Task, message: Message, context: Context) -> Message:
        name = sites.partition.clients[int(context.node_config["partition-id"])]
        data = sites.partition.data_of(name, records.round_of(message))
        instruction, stored = records.decode_parts(message.content), sites.states.get(name)
        reply, state = perform(sites.client, task, instruction, stored, data, keyed_globals, sites.partition.seed)
        if fault := fault_in_form(reply):
            return Message(Error(CLIENT_APP_RAISED, fault), reply_to=message)
        assert isinstance(reply, Reply)
        if state is not None:
            sites.states.propose(name, state)
        return Message(records.encode_reply(reply), reply_to=message)

    app.train()(partial(answer, "train"))
    app.evaluate()(partial(answer, "evaluate"))
    app.query()(partial(answer, "query"))
    return app

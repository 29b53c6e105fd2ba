"""A run's method as it stood after the last round, rebuilt from the folder alone."""

from contextlib import closing
from dataclasses import dataclass
from functools import partial

from fedsim.base.client import Client
from fedsim.base.strategy import Strategy
from fedsim.engine.federation import build_topology, make_round
from fedsim.engine.method import build_strategy
from fedsim.engine.options import with_options
from fedsim.errors import InputError, blaming, brief, suggest
from fedsim.exchange.round import Round
from fedsim.parts import Parts, Weights, copy_parts
from fedsim.randomness import keyed_globals
from fedsim.roster import Roster
from fedsim.runtimes import DEPLOYMENT
from fedsim.scenario.document import Document
from fedsim.scenario.schema import Settings
from fedsim.store import folder
from fedsim.store.checkpoint import Checkpoint
from fedsim.store.client_states import ClientStates
from fedsim.store.result import Run
from fedsim.store.server_state import ServerState


@dataclass(frozen=True)
class Restored:
    strategy: Strategy
    round: Round
    state: Parts
    """Of the client that was asked for."""

    def weights_of(self, client: Client, name: str) -> Weights:
        """The weights that this client was evaluated with."""
        return client.begin(copy_parts(self.strategy.instruct_evaluation(self.round, name)), self.state)


def restore_client(run: Run, settings: Settings, document: Document) -> Client:
    client: Client = run.trained_plugin("client", settings.client, document).build()
    client.bind(run.build_model(), settings.train)
    return client


def restore_method(run: Run, settings: Settings, document: Document, client: Client, name: str | None) -> Restored:
    if name is not None and settings.runtime.name == DEPLOYMENT:
        raise InputError(
            f"{run.path}: --client is for simulations. Each site has its own folder; name that, without it."
        )
    if run.status != "finished" or not folder.holds_checkpoint(run.path):
        raise InputError(f"{run.path}: this needs a finished run with its {folder.CHECKPOINT}. Finish or restore it.")
    clients = Roster(run.clients["client"])
    if name is not None and name not in clients:
        raise InputError(f"{run.path}: the run has no client {brief(name)}. {suggest(name, clients[:40])}")
    with closing(Checkpoint(run.path / folder.CHECKPOINT)) as checkpoint:
        server = ServerState.read(checkpoint)
        state = {} if name is None else ClientStates(checkpoint, 0).get(name).restore()
    strategy, model = build_strategy(run.trained_plugin("strategy", settings.strategy, document), client), client.model
    strategy, _ = with_options(strategy, client, settings, document)
    round = partial(make_round, settings, clients, model, build_topology(settings, clients))

    with blaming("strategy", "loading the checkpoint"), keyed_globals(settings.seed, "setup"):
        strategy.setup(start := round(0, model.initial_weights() if strategy.has_global_model else {}))
        strategy.equip(client, start)
        strategy.load_state_dict({key: value.restore() for key, value in server.strategy.items()})
    return Restored(strategy, round(server.round, server.weights), state)

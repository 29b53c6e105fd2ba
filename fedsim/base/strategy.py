"""The server half of a method."""

import logging
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result
from flwr.serverapp.strategy import Strategy as FlowerStrategy

from fedsim.base.client import Answer, Client
from fedsim.base.explaining import NewRows
from fedsim.base.flags import Flagged
from fedsim.base.hosting import FlowerHosting
from fedsim.data.rows import ClientData
from fedsim.exchange.messages import Part, Reading
from fedsim.exchange.queries import Ask
from fedsim.exchange.round import Round
from fedsim.exchange.updates import Updates
from fedsim.exhibits import Cell, Exhibit
from fedsim.parts import WEIGHTS, Parts, Weights


class Strategy(Flagged, FlowerStrategy):
    """Chooses a cohort, instructs it, and turns its replies into a change to the model.

    Constructor arguments become YAML options, and attributes on `self` are checkpointed.
    """

    client: str | type[Client] = "supervised"
    """The client half that this strategy needs: a class, or a registered name."""
    personalised = False
    """Whether `metrics.accuracy` is the mean over the clients' own models."""
    has_global_model = True
    """Without one, `round.weights` is empty and the run stores no model."""
    pools_rows = False
    """Whether a client that trains is given every client's training rows, as only a simulation can."""
    uses_topology = False
    """Whether it follows the scenario's `topology`, through `round.mixing`."""
    reads: Reading = "each"
    """How `aggregate` reads the weights. A subclass that overrides `aggregate` starts again from `each`."""
    reads_each_later = False
    """Whether a later round reads single replies, though round 1 reads only sums. `check` sees only round 1."""
    outputs: tuple[str, ...] = ()
    """The names of the files and folders that `export` adds to the run folder."""
    queries: Mapping[str, Answer] = {}
    """What `select`, `follow_up` and `conclude` may ask: by topic, the function that answers at a site."""
    buffer: int | None = None
    """Makes training asynchronous: `clients_per_round` clients work at once, and a round ends at this many replies."""
    sends_slices = False
    """Whether a client's `weights` may be the leading corner of each tensor. Zeros fill its update up."""
    has_server_step = False
    """Whether `aggregate` is an optimiser already, so that a `server` block is refused."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        deciding = next(base for base in cls.__mro__ if vars(base).keys() & {"reads", "aggregate"})
        if "reads" not in vars(deciding):
            cls.reads = "each"

    def defaults(self) -> dict[str, Any]:
        """Values, by dotted key, for settings that the scenario leaves out."""
        return {}

    def setup(self, round: Round) -> None:
        """Make the starting state, before round 1. Raise ValueError to refuse the scenario."""

    def equip(self, client: Client, round: Round) -> None:
        """Hand the client half those options that both halves need, after `setup`. Never hand it state."""

    def select(self, round: Round) -> Sequence[str]:
        """The clients that take part. By default a uniform sample, the same for every strategy at one seed."""
        return round.sample(round.clients_per_round)

    def instruct(self, round: Round, client: str) -> Parts:
        """What one client is sent. Hand the same tensors to many clients and they are held once."""
        return {WEIGHTS: round.weights} if round.weights else {}

    def instruct_evaluation(self, round: Round, client: str) -> Parts:
        """What a client is sent to be evaluated; `round.weights` is then the new model. It must change nothing."""
        return self.instruct(round, client)

    def instruct_personalising(self, round: Round, client: str) -> Parts | None:
        """For a `personalised` method, a last training before each evaluation. It sends nothing back, and must
        change no state that later rounds read."""
        return None

    def workload(self, round: Round, client: str) -> float:
        """For the clock, the cost of this client's round, where plain training of the whole model is 1."""
        return 1.0

    def reply_bytes(self, round: Round, client: str) -> int | None:
        """For the clock, the size of this client's reply, if it is not that of the tensors in `expects`."""
        return None

    def expects(self, round: Round) -> dict[str, Part]:
        """The parts of a reply. A client that sends anything else is left out."""
        return {WEIGHTS: Part(round.weights, self.reads)} if round.weights else {}

    @abstractmethod
    def aggregate(self, updates: Updates) -> Weights | None:
        """The change to add to the global model, or None for no change."""

    def follow_up(self, round: Round, cohort: Sequence[str], ask: Ask) -> None:
        """With `queries`, ask clients more after `aggregate`. `round.weights` is the new model; `cohort` counted."""

    def conclude(self, round: Round, ask: Ask) -> None:
        """Measure the final model. No checkpoint keeps what this changes, and its traffic is not counted."""

    def report(self, round: Round) -> Sequence[Exhibit]:
        """The method's own tables and charts. It is called once, after the last round, with the final model."""
        return ()

    def report_pooled(self, round: Round, clients: Iterable[ClientData]) -> Sequence[Exhibit]:
        """More exhibits, from every client's rows. Only a simulation calls it, so no result may depend on it."""
        return ()

    def describe(self, round: Round, client: str) -> dict[str, Cell]:
        """More columns for a client's row of clients.csv."""
        return {}

    def export(self, round: Round, folder: Path) -> None:
        """Write `outputs` into an empty folder, after the last round."""

    def explain(self, round: Round, rows: NewRows) -> dict[str, Any] | None:
        """More columns for `fedsim predict --explain`, or None if the method has no explanations."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps of this strategy."""
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up a checkpoint, after `setup`."""
        vars(self).update(state)

    # Flower's interface, for use in a ServerApp that someone has written by hand.

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
        *,
        seed: int | None = None,
        clients_per_round: int | None = None,
        min_nodes: int = 1,
    ) -> Result:
        """Flower's own loop. Each round first waits, for up to `timeout`, until enough nodes are connected."""
        vars(self)["_hosting"] = FlowerHosting(self, seed, clients_per_round, min_nodes, timeout)
        try:
            return super().start(grid, initial_arrays, num_rounds, timeout, train_config, evaluate_config, evaluate_fn)
        finally:
            del vars(self)["_hosting"]

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self._hosted().configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        return self._hosted().aggregate_train(replies)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self._hosted().configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        return self._hosted().aggregate_evaluate(replies)

    def summary(self) -> None:
        logging.getLogger("flwr").info("\t└──> fedsim strategy %s", type(self).__name__)

    def _hosted(self) -> FlowerHosting:
        # Flower's wrapper strategies call the four methods above without `start`.
        if "_hosting" not in vars(self):
            vars(self)["_hosting"] = FlowerHosting(self)
        hosting: FlowerHosting = vars(self)["_hosting"]
        return hosting

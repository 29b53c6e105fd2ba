"""The server half of a method."""

import logging
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, ClassVar

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result
from flwr.serverapp.strategy import Strategy as FlowerStrategy
from torch import Tensor

from fedsim.common.errors import RunError
from fedsim.common.exhibits import Cell, Exhibit
from fedsim.common.parts import WEIGHTS, Parts, Weights
from fedsim.core.client import Answer, Client
from fedsim.core.flower.hosting import FlowerHosting
from fedsim.core.introspection import Flagged, check_strategy_overrides, is_stated
from fedsim.core.replies import Part, Reading
from fedsim.core.round import Ask, Round, Updates
from fedsim.data.federated import ClientData


@dataclass(frozen=True)
class NewRows:
    """The rows that `fedsim predict --explain` hands to a strategy's `explain`.

    Attributes:
        x: The preprocessed inputs.
        outputs: The model's outputs for each row.
        texts: Each text column as written.
        top: How many features to give for a row.
        client: The client whose model made the predictions, or None for the global model.
        folder: The run folder, which holds the strategy's `outputs`.
        predict: Gives the same model's outputs for other preprocessed inputs.
    """

    x: Tensor
    outputs: Tensor
    texts: dict[str, list[str]]
    top: int
    client: str | None
    folder: Path
    predict: Callable[[Tensor], Tensor]


class Queries:
    """Asking the clients more than their training tells."""

    queries: Mapping[str, Answer] = {}
    """What the strategy may ask: by topic, the function that answers at a site."""
    reads_each_later = False
    """Whether a query or a later step reads single replies. `check` sees only the first step of round 1."""

    def follow_up(self, round: Round, cohort: Sequence[str], ask: Ask) -> None:
        """Send `queries` after `aggregate`. `round.weights` is the new model, and `cohort` has the accepted clients."""

    def conclude(self, round: Round, ask: Ask) -> None:
        """Send `queries` after the last round. Changes to `self` are not checkpointed, and traffic is not counted."""


class Reporting:
    """What a method adds to a finished run."""

    outputs: tuple[str, ...] = ()
    """The names of the files and folders that `export` adds to the run folder."""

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


class CostModel:
    """What a client's round costs on the simulated clock."""

    def workload(self, round: Round, client: str) -> float:
        """For the clock, the cost of this client's round, where plain training of the whole model is 1."""
        return 1.0

    def reply_bytes(self, round: Round, client: str) -> int | None:
        """For the clock, the size of this client's reply, if it is not that of the tensors in `expects`."""
        return None


class Strategy(Flagged, Queries, Reporting, CostModel, FlowerStrategy):
    """The server half of a method. It chooses a cohort, instructs it, and turns the replies into a model change.

    Most methods override only `aggregate`, and perhaps `instruct` and `expects`. Constructor arguments become YAML
    options, and attributes on `self` are checkpointed. Set `client` if the method needs its own client half.

    Examples:
        >>> import fedsim
        >>> class Median(fedsim.Strategy):
        ...     def aggregate(self, updates):
        ...         return {name: stack.median(dim=0).values for name, stack in updates.stacked().items()}
        >>> run = fedsim.run({"data": "wine", "strategy": Median, "rounds": 2}, report=False)
    """

    client: str | type[Client] = "supervised"
    """The client half that this strategy needs: a class, or a registered name."""
    reads: Reading = "each"
    """How `aggregate` reads the weights. It is `each` for a subclass that overrides `aggregate`, unless that sets it.
    """
    earlier_defaults: ClassVar[Mapping[str, Any]] = {}
    """The former default of each option whose default you have changed. A stored run that had that value, or lacked the
    option, resumes with it.
    """
    not_checkpointed: tuple[str, ...] = ()
    """The attributes that the constructor or `setup` makes again. `_*` stands for all the private ones."""

    def setup(self, round: Round) -> None:
        """Make the starting state, before round 1. Raise ValueError to refuse the scenario."""

    def select(self, round: Round) -> Sequence[str]:
        """The clients that take part. By default a uniform sample, the same for every strategy at one seed."""
        return round.sample(round.clients_per_round)

    def instruct(self, round: Round, client: str) -> Parts:
        """Return the parts that one client is sent. Tensors that several clients share are held in memory once."""
        return {WEIGHTS: round.weights} if round.weights else {}

    def expects(self, round: Round) -> dict[str, Part]:
        """Declare the parts of a reply. A client that sends anything else is left out."""
        return {WEIGHTS: Part(round.weights, self.reads)} if round.weights else {}

    @abstractmethod
    def aggregate(self, updates: Updates) -> Weights | None:
        """Return the change to add to the global model, or None for no change."""

    # What fewer methods need.

    personalised = False
    """Whether `metrics.accuracy` is the mean over the clients' own models."""
    has_global_model = True
    """Without one, `round.weights` is empty and the run stores no model."""
    pools_rows = False
    """Whether a client that trains is given every client's training rows, as only a simulation can."""
    pools_sums = False
    """Whether its result is exactly that of the pooled rows. A request is then repeated until every client has answered
    it, and a deployment of three sites or more uses secure aggregation by default."""
    uses_topology = False
    """Whether it follows the scenario's `topology`, through `round.mixing`."""
    buffer: int | None = None
    """Makes training asynchronous: `clients_per_round` clients work at once, and a round ends at this many replies."""
    sends_slices = False
    """Whether a client may be sent only the first rows and columns of each tensor. Its update is padded with zeros."""
    most_rounds = 0
    """For a method that overfits as it goes on: the most rounds to run where the scenario leaves `rounds` out. The run
    then stops once the validation loss no longer falls, and keeps its best model.
    """
    has_server_step = False
    """Whether `aggregate` is an optimiser already, so that a `server` block is refused."""
    takes_newcomers = False
    """Whether a site may join a running study. That is safe if nothing depends on the first round's list of clients. It
    is False for a subclass that overrides `setup`, `select` or `aggregate`, unless the subclass sets it.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not is_stated(cls, "reads", after=("aggregate",)):
            cls.reads = "each"
        if not is_stated(cls, "takes_newcomers", after=("setup", "select", "aggregate")):
            cls.takes_newcomers = False

    def defaults(self) -> dict[str, Any]:
        """Values, by dotted key, for settings that the scenario leaves out."""
        return {}

    def equip(self, client: Client, round: Round) -> None:
        """Give the client half the options that both halves need, after `setup`. Never give it state."""

    def relay_order(self, round: Round, cohort: Sequence[str]) -> Sequence[str] | None:
        """Return the cohort in the order in which it should train, or None for all at once.

        In a relay, each client is sent the weights that the previous client has trained.
        """
        return None

    def instruct_evaluation(self, round: Round, client: str) -> Parts:
        """What a client is sent to be evaluated; `round.weights` is then the new model. It must change nothing."""
        return self.instruct(round, client)

    def instruct_personalising(self, round: Round, client: str) -> Parts | None:
        """For a `personalised` method, a last training before each evaluation. It sends nothing back, and must
        change no state that later rounds read."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps of this strategy."""
        skipped = self.not_checkpointed
        return {
            name: value for name, value in vars(self).items() if not any(fnmatchcase(name, each) for each in skipped)
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the attributes from a checkpoint, after `setup`."""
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
        """Run this strategy in Flower's own loop, from a hand-written ServerApp. That loop has no checkpoints.

        The other arguments are those of Flower's `Strategy.start`.

        Args:
            seed: The seed for the choice of clients and the hooks. Without it, the global generators follow a secret.
            clients_per_round: The size of the cohort. By default every connected node.
            min_nodes: Each round first waits, for up to `timeout` seconds, until this many nodes are connected.
        """
        self._hosted(seed, clients_per_round, min_nodes, timeout)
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

    def _hosted(self, *options: Any) -> FlowerHosting:
        # Flower's wrapper strategies call the four methods above without `start`.
        if options or "_hosting" not in vars(self):
            check_strategy_overrides(self, in_flowers_loop=True)
            if self.uses_topology or self.buffer or self.sends_slices:
                limit = "has no topology" if self.uses_topology else "needs replies of one shape from one cohort"
                raise RunError(f"Flower's own loop {limit}. Run this strategy in a scenario with `runtime: flower`.")
            vars(self)["_hosting"] = FlowerHosting(self, *options)
        hosting: FlowerHosting = vars(self)["_hosting"]
        return hosting

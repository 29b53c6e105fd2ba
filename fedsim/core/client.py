"""The client half of a method, and the trainer that does its gradient descent."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar

import torch
from torch import Tensor

from fedsim.common.errors import CODE_FAILURES, InputError, describe
from fedsim.common.exhibits import Exhibit
from fedsim.common.parts import WEIGHTS, Parts, Weights, map_tensors, own
from fedsim.common.randomness import forward_pass
from fedsim.core.introspection import Flagged
from fedsim.core.replies import Reply
from fedsim.core.round import Round
from fedsim.core.scores import Scores, score_splits
from fedsim.data.batch import Arguments, map_batch
from fedsim.data.federated import ClientData, Rows
from fedsim.data.written import AsWritten, Written
from fedsim.models.accelerator import is_out_of_memory
from fedsim.models.model import Model
from fedsim.scenario.train import TrainSettings
from fedsim.tasks import Floats
from fedsim.tasks.own import OwnTask

Answer = Callable[["Client", Parts, Parts, ClientData], Parts]
"""The function that answers a query at a site. It takes (client, instruction, state, data) and returns the parts to
send.
"""


@dataclass(frozen=True)
class TrainJob:
    """One client's local training, as a `Trainer` is given it.

    Attributes:
        data: The client's rows.
        instruction: What the server sent.
        state: The dict that the client keeps between rounds.
        start: The weights to train from, which the client's `begin` gave. They must not be changed in place.
        steps: The number of steps, or None for the scenario's epochs or steps.
        frozen: The names of the weights that must not be trained.
        slot: The name under which the optimiser's state is kept, if a client trains several times in a round.
    """

    data: ClientData
    instruction: Parts
    state: Parts
    start: Weights
    steps: int | None = None
    frozen: Collection[str] = ()
    slot: str = ""


@dataclass(frozen=True)
class Trained:
    """The outcome of one client's local training.

    Attributes:
        weights: The trained weights.
        steps: How many optimiser steps were taken.
        lr: This round's learning rate.
        loss: The mean loss over every row seen, without the penalty. It is NaN under DP-SGD, and may be None for the
            user's own loop.
        data: The client's rows.
    """

    weights: Weights
    steps: int
    lr: float
    loss: float | None
    data: ClientData


class Trainer(ABC):
    """The base class for your own way to carry out local training. Set an instance as a client's `local_trainer`."""

    def unsupported(self, client: "Client") -> str | None:
        """Return the reason why this client's model or settings cannot be trained, or None if they can."""
        return None

    @abstractmethod
    def train(self, client: "Client", jobs: Sequence[TrainJob]) -> Iterable[Trained]:
        """Train each job, and return the outcomes in any order. Do not write into a job's `start`."""

    def _leaves_instructions(self, client: "Client") -> bool:
        """Whether it is known never to write into a job's instruction, which then needs no copy."""
        return False


class CannotBatch(Exception):
    """These clients must train one at a time. The message says why."""


USERS_CODE = "batching raised"
OWN_BUG = "of a bug in fedsim's batched training, which we ask you to report:"


@contextmanager
def falling_back(cause: str) -> Iterator[None]:
    """Whatever fails in here is tried again for one client at a time. The innermost block gives the cause.

    The user's code may well refuse to be batched. A failure of fedsim's own says so, and the tests watch for that.
    """
    try:
        yield
    except CODE_FAILURES as error:
        if isinstance(error, CannotBatch) or is_out_of_memory(error):
            raise
        raise CannotBatch(f"{cause} {describe(error)}") from error


class ClientReporting:
    """What a client adds to the metrics, the report and the run folder."""

    outputs: tuple[str, ...] = ()
    """The names of the files and folders that `export` adds to the run folder."""

    def measure(self, instruction: Parts, state: Parts, data: ClientData) -> dict[str, float]:
        """Return the method's own metrics for this client, at each evaluation. It must not change `state`."""
        return {}

    def combine(self, figures: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
        """At the server, turn what `measure` gave into the run's metrics. By default these are the means.

        Args:
            figures: Each client's metrics, by the client's name.
        """
        names = dict.fromkeys(name for own in figures.values() for name in own)
        return {name: fmean(own[name] for own in figures.values() if name in own) for name in names}

    def exhibits(self, instruction: Parts, state: Parts, data: ClientData) -> Sequence[Exhibit]:
        """This client's tables and charts for the report, after the last round. A real site never sends them."""
        return ()

    def exhibits_of_all(self, round: Round) -> Sequence[Exhibit]:
        """At the server: tables and charts from the final `round.weights`, and every client's `report`."""
        return ()

    def report(self, state: Parts) -> Any:
        """Return JSON or tensors from this client's final state. The strategy finds them in `round.reports`."""
        return None

    def export(self, instruction: Parts, state: Parts, data: ClientData, folder: Path) -> None:
        """Write this client's share of `outputs`, after the last round. The instruction is that of an evaluation."""


class Client(Flagged, ClientReporting):
    """The client half of a method. By default it trains the model by gradient descent on the task's loss.

    Most methods override only `loss` or `penalty`, and perhaps `begin` and `reply`. Constructor arguments become YAML
    options. One object serves every client, so keep only settings on `self`.

    The hooks share these arguments:

    - `instruction`: the parts that the server sent.
    - `state`: the dict that this client keeps between rounds. It starts empty, and changes to it are kept only if the
    reply is accepted.
    - `data`: the client's rows, as a `fedsim.ClientData`.
    - `weights`: a dict of tensors, with which `self.model(weights, x)` runs the network.

    Attributes:
        model: The model. fedsim sets it before `setup`.
        train: The scenario's `train` block. fedsim sets it before `setup`.

    Examples:
        >>> import fedsim
        >>> class Decayed(fedsim.Client):
        ...     def penalty(self, weights, instruction, state):
        ...         return 1e-3 * sum(tensor.square().sum() for tensor in weights.values())
        >>> run = fedsim.run({"data": "wine", "client": Decayed, "rounds": 2}, report=False)
    """

    model: Model
    train: TrainSettings
    _trainer: Trainer

    def setup(self) -> None:
        """Prepare, once `model` and `train` are set. Raise ValueError to refuse the scenario."""

    def begin(self, instruction: Parts, state: Parts) -> Weights:
        """Return the weights that this client trains from and is evaluated with. By default those it received."""
        weights: Weights = instruction[WEIGHTS]
        return weights

    def predict(self, weights: Weights, x: Tensor) -> Tensor:
        """The model's outputs for each row."""
        return self.model(weights, x)

    def loss(self, weights: Weights, batch: Rows, instruction: Parts, state: Parts) -> Tensor:
        """Return the loss of each row. It must be a pure function, because many clients run through it at once."""
        losses: Tensor = self._through_task(self.model.task.loss, weights, batch)
        return losses

    def penalty(self, weights: Weights, instruction: Parts, state: Parts) -> Tensor | None:
        """Return a term to add to each batch's mean loss, or None. It is left out of `train_loss`, and must be pure."""
        return None

    def reply(self, trained: Trained, instruction: Parts, state: Parts) -> Parts:
        """The parts to send after training. This is also the place to update `state`."""
        return {WEIGHTS: trained.weights}

    def work(self, instruction: Parts, state: Parts, data: ClientData) -> Reply:
        """A client's whole round. Override it where the work is not gradient descent."""
        trained = self.train_locally(instruction, state, data)
        return Reply(self.reply(trained, instruction, state), len(data._train_source()[1]), trained.loss)

    def train_locally(
        self, instruction: Parts, state: Parts, data: ClientData, steps: int | None = None, slot: str = ""
    ) -> Trained:
        """Run the usual training, from `begin` to the last step. Call it from your own `work`.

        Args:
            instruction: What the server sent.
            state: The client's state.
            data: The client's rows.
            steps: The number of steps, in place of the scenario's epochs or steps.
            slot: The name under which the optimiser's state is kept, if you train several times in a round.
        """
        steps = steps or data.step_limit or self.local_steps(instruction, data)
        job = TrainJob(data, instruction, state, self.begin(instruction, state), steps, slot=slot)
        return next(iter(self._trainer.train(self, [job])))

    # What fewer methods need.

    default_model: str | type | None = None
    """The model when the scenario names none. Without it, the data decides."""
    personalised = False
    """Whether `metrics.accuracy` is the mean over the clients' own models."""
    begins_as_sent = True
    """Whether `begin` returns the received weights unchanged, so that many clients can be evaluated in one pass. It is
    False for a subclass that overrides `begin`, unless the subclass sets it.
    """
    has_pure_hooks = True
    """Whether its training reads no variable that changes during the run, and changes nothing but its arguments.

    A simulation may then train in other processes, or run `begin` and `reply` once for many clients. It is False for a
    subclass that overrides a hook of training, unless the subclass sets it. Your own class sets it for your network,
    task, optimiser and Dataset too.
    """
    earlier_defaults: ClassVar[Mapping[str, Any]] = {}
    """The former default of each option whose default you have changed. A stored run that had that value, or lacked the
    option, resumes with it.
    """
    stands_alone = False
    """Whether a built-in client is a method by itself, and so stays when an override changes the strategy."""
    keeps_private = False
    """Whether it keeps to itself the parameters that a model marks as private."""
    unsavable: str | None = None
    """Why its weights cannot be saved in the model's own format, such as peft's."""
    is_portable = True
    """Whether it computes on any device, so that `runtime.device: auto` may use a GPU. It is False for a subclass that
    overrides `loss`, `penalty`, `predict`, `score` or `work`, unless the subclass sets it.
    """
    as_written: AsWritten | None = None
    """Set it, here or in the constructor, to have the rows as the user wrote them in `rows.cells`."""
    allows_dp_sgd = True
    """Whether it reads its rows only through the usual training. A class with its own `work` must set it again."""
    update_parts: tuple[str, ...] = (WEIGHTS,)
    """The parts of a training reply that count as model updates, to which the disclosure floor does not apply."""
    reply_description = ""
    """What its replies hold, in words for a site's `--check`, where the first reply of round 1 does not show that."""
    shares_rows = False
    """Whether every client has all the rows, and the partition only says how many clients there are."""
    takes_step_limit = True
    """Whether it stops at `data.step_limit`, as partial work needs. A class with its own `work` must set it again."""
    has_opaque_loop = False
    """Whether it trains in the user's own code, in which fedsim sees no step."""
    loads_own_data = False
    """Whether a scenario may leave `data` out. `data.place` then says which client it is."""
    local_trainer: Trainer | None = None
    """A `fedsim.Trainer` to use in place of the one that fedsim would choose."""

    def defaults(self) -> dict[str, Any]:
        """Values, by dotted key, for settings that the scenario and the strategy leave out."""
        return {}

    def check(self, rows: Rows) -> None:
        """Raise InputError to refuse the data. It is called before the run, once with the rows of each split."""

    def local_steps(self, instruction: Parts, data: ClientData) -> int | None:
        """How many steps to train for. None leaves it to the scenario's `train`."""
        return None

    def parameter_groups(self, names: list[str], lr: float, instruction: Parts) -> list[dict[str, Any]]:
        """The optimiser's groups as in torch.optim, with names under `params`. What no group names stays frozen."""
        return [{"params": names}]

    def adjust_gradients(
        self, gradients: Weights, weights: Weights, batch: Rows, instruction: Parts, state: Parts
    ) -> Weights:
        """The gradients to step along, from those of the batch's loss and the penalty."""
        return gradients

    def after_each_step(self, weights: Weights, instruction: Parts, state: Parts) -> None:
        """It may change the weights in place, as a projection does."""

    def work_together(
        self, instructions: Sequence[Parts], states: Sequence[Parts], data: Sequence[ClientData]
    ) -> Sequence[Reply]:
        """Do `work` for several clients at once, with the same results. If this raises, `work` runs for each."""
        return [self.work(*each) for each in zip(instructions, states, data, strict=True)]

    def evaluate(self, instruction: Parts, state: Parts, data: ClientData) -> dict[str, float]:
        """This client's metrics on its test and validation rows. Changes to `state` are not kept."""
        if not self.model.names:
            return {}
        return score_splits(self.score, self.begin(instruction, state), data.test, data.validation)

    @torch.no_grad()
    def score(self, weights: Weights, rows: Rows) -> dict[str, float]:
        """The metrics of some weights on some rows. The server uses it for the global model too."""
        if self.as_written and not self.as_written.prepared:
            return {}
        model, weights = self.model, self.model.visit(weights)
        if isinstance(model.task, OwnTask):
            return self._score_own(model.task, weights, rows)
        statistics = model.task.no_statistics()
        for _, part in model.parts_of(rows, self.train):
            with forward_pass(), model.evaluating():
                outputs = self.predict(weights, map_batch(model.visit, part.x))
            model.count(weights, part, outputs.cpu(), statistics)
        return Scores.of(model.task, statistics)

    def _score_own(self, task: OwnTask, weights: Weights, rows: Rows) -> Scores:
        with task.summing() as sums:
            for _, part in self.model.parts_of(rows, self.train):
                with forward_pass(), self.model.evaluating():
                    sums.add(self._through_task(task.metrics, weights, self.model.visit(part)), len(part))
            return Scores.of(task, task.statistics_of(sums))

    def _through_task(self, hook: Callable[[Any, Any], Any], weights: Weights, rows: Rows) -> Any:
        """The user's own task gets the module itself, unless `predict` has something to add to it."""
        if not isinstance(self.model.task, OwnTask):
            return hook(partial(self.predict, weights), rows)
        if type(self).predict is not Client.predict:
            return hook(lambda *given, **named: self.predict(weights, Arguments.of(*given, **named)), rows.batch)
        with self.model.accelerator.computing():
            return self.model.as_module(weights, lambda module: hook(module, rows.batch))

    def predict_written(self, weights: Weights, cells: Written) -> dict[str, Any]:
        """The columns of `fedsim predict`, for a client that reads a table in its own way."""
        raise InputError(f"{type(self).__name__} makes no predictions. Use the files in the run's folder.")


@torch.no_grad()
def row_losses(client: Client, weights: Weights, rows: Rows) -> Floats:
    """The task's loss of each row, whatever loss the client trains on."""
    weights, losses = map_tensors(own, weights), torch.zeros(len(rows), dtype=torch.float64)
    for indices, part in client.model.parts_of(rows, client.train):
        losses[indices] = Client.loss(client, weights, part, {}, {}).double()
    return losses.numpy()

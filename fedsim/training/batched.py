"""Many clients' training as one batch: each step moves every client that still has rows."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Protocol, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedsim.common.parts import Weights, change_dtype, own
from fedsim.core.client import CannotBatch, Client, Trained, Trainer, TrainJob
from fedsim.core.introspection import own_hooks
from fedsim.core.low_rank import CohortWeights, LowRank, Stack, dense
from fedsim.core.replies import Part, PartialAggregate, Stacks, aggregate_stacks
from fedsim.core.spec import STEP_HOOKS, MethodSpec
from fedsim.data.federated import Rows
from fedsim.models.estimator import Estimator
from fedsim.models.model import Model
from fedsim.models.modules import has_gradient_hooks
from fedsim.tasks import SummedTask
from fedsim.training.batched_optimizer import BatchedOptimizer, sgd_factors
from fedsim.training.contexts import Contexts
from fedsim.training.dropout import Dropout
from fedsim.training.minibatches import CohortBatches
from fedsim.training.mlp_gradients import MlpGradients
from fedsim.training.optimizers import trainable_names
from fedsim.training.own_loss import OutputLoss, OwnLoss
from fedsim.training.quadratic import Quadratic, quadratic_penalties
from fedsim.training.replay import Replay
from fedsim.training.steered import SteeredClient, SteeredGradients, steers_together
from fedsim.training.vmap_gradients import VmapGradients


class Gradients(Protocol):
    """One way to differentiate a cohort's step."""

    def gradients(self, weights: CohortWeights, batch: Rows, scale: Tensor) -> tuple[Tensor, dict[str, Stack]]:
        """Each row's loss, and each client's gradient of `sum(scale * loss)`. Both are (clients, rows)."""


def output_loss(
    client: Client, spec: MethodSpec, contexts: Callable[[], Contexts], sample: Callable[[], Rows]
) -> OutputLoss | None:
    """Return the loss as a function of the network's outputs, or None if a replay cannot use it.

    That needs a recorded network, and a loss that reads only the outputs for the unchanged batch. A user's own loss is
    tried on `sample`, which is a batch of the first client.
    """
    if not (operations := client.model.operations):
        return None
    if spec.client_hooks.isdisjoint({"loss", "predict"}):
        return partial(_of_task, client.model.task)
    loss = OwnLoss(client, contexts())
    return loss if loss.works_on(sample(), operations[-1].shape) else None


def _of_task(task: SummedTask, outputs: Tensor, batch: Rows, scale: Tensor) -> tuple[Tensor, Tensor]:
    if task.mixes_rows:
        return task.criterion_and_gradient(outputs, batch.y, scale)
    losses, gradient = task.criterion_and_gradient(outputs.flatten(0, 1), batch.y.flatten(0, 1), scale.flatten())
    return losses.view(scale.shape), gradient.reshape(outputs.shape)


def replaying(model: Model, loss: OutputLoss, dropout: Dropout) -> Gradients:
    """Choose the fastest way to take gradients for a model whose operations are recorded."""
    operations = model.operations
    return MlpGradients.of(model, operations, loss, dropout) or Replay(model, operations, loss, dropout)


def stacked(starts: Tensor, clients: int, is_kernel: bool) -> Tensor:
    """Make a copy of a tensor for each client. Convolution kernels are laid out with their channels last."""
    stack = starts.expand(clients, *starts.shape[1:])
    return own(stack.movedim(2, -1)).movedim(-1, 2) if is_kernel else own(stack)


def _replay_is_needed_for(model: Model) -> str | None:
    """Name the feature of the network that `torch.vmap` cannot handle, if there is one."""
    if any(isinstance(layer, nn.RNNBase) for layer in model.module.modules()):
        return "a recurrent layer"
    return "buffers that follow its batches, as BatchNorm's do" if model.keeps_statistics else None


class BatchedTrainer(Trainer):
    """Trains many jobs as one batch. Their weights, instructions and states must have the same `form`."""

    def __init__(self, spec: MethodSpec) -> None:
        self._spec = spec

    def unsupported(self, client: Client) -> str | None:
        unbatched = STEP_HOOKS - {"adjust_gradients"} if steers_together(client) else STEP_HOOKS
        if reason := self._spec.own_hook(*sorted(unbatched)):
            return reason
        if self._spec.as_written:
            return f"{self._spec.client_class} reads its rows as written"
        if isinstance(client.model.module, Estimator):
            return "a scikit-learn estimator fits itself"
        if client.model.has_other_references:
            return "the network reaches a parameter other than by its name"
        if has_gradient_hooks(client.model.module):
            return "the network has hooks on its gradients"
        if not client.model.operations and (need := _replay_is_needed_for(client.model)):
            return f"the network has {need}, and its `forward` cannot be recorded"
        return None

    def train(self, client: Client, jobs: Sequence[TrainJob]) -> "Cohort":
        kind = _SteeredCohort if "adjust_gradients" in self._spec.client_hooks else Cohort
        return kind(client, self._spec, jobs)


class Cohort:
    """The stacked weights of some jobs. The constructor trains them."""

    _kind_of_batches = CohortBatches

    def __init__(self, client: Client, spec: MethodSpec, jobs: Sequence[TrainJob]) -> None:
        self._client, self._spec, model = client, spec, client.model
        self._lr = client.train.lr_in(jobs[0].data.round)
        self._batches = self._kind_of_batches(jobs, client.train, model)
        self.jobs, self.examples = self._batches.jobs, self._batches.examples
        self._frozen = jobs[0].frozen
        self._starts = {name: self._together([job.start[name] for job in self.jobs]) for name in jobs[0].start}
        with model.training():
            self._penalty = self._quadratic_penalty() if "penalty" in spec.client_hooks else {}
            replay = self._replay()
            matrices, kernels = (model.operations.matrices, model.operations.kernels) if replay else ({}, frozenset())
            self._weights: dict[str, Tensor | LowRank] = {
                name: self._low_rank(name, matrices.get(name)) or stacked(starts, len(jobs), name in kernels)
                for name, starts in self._starts.items()
            }
            self.losses = self._train(replay or self._mapped)

    def updates(self) -> dict[str, Stack]:
        """Trained minus starting weights. It reuses the weights' memory, so it is the last call."""
        updates: dict[str, Stack] = {}
        for name, stack in self._weights.items():
            if isinstance(stack, LowRank):
                updates[name] = stack.change()
            else:
                dtype = change_dtype(stack.dtype)
                updates[name] = stack.to(dtype).sub_(self._starts[name].to(dtype))
        return updates

    def aggregate(self, stacks: Stacks, expected: dict[str, Part]) -> PartialAggregate:
        """Add up the jobs' replies, whose tensors are stacked in the order of `jobs`."""
        names = [job.data.client for job in self.jobs]
        examples, losses = dict(zip(names, self.examples, strict=True)), dict(zip(names, self.losses, strict=True))
        return aggregate_stacks(examples, losses, stacks, expected)

    def __iter__(self) -> Iterator[Trained]:
        """What sequential training would have returned for each job. As with `updates`, call it last."""
        stacks = {}
        for name, stack in self._weights.items():
            whole = dense(stack.change()).add_(stack.start) if isinstance(stack, LowRank) else stack
            stacks[name] = whole.contiguous().to(self.jobs[0].start[name].device)
        for index, job in enumerate(self.jobs):
            weights = {name: stack[index] for name, stack in stacks.items()}
            yield Trained(weights, int(self._batches.steps[index]), self._lr, self.losses[index], job.data)

    def _together(self, tensors: Sequence[Tensor]) -> Tensor:
        """The jobs' values on the device, with a first axis of one if they share them."""
        is_shared = all(tensor is tensors[0] for tensor in tensors)
        return self._client.model.visit((tensors[0][None] if is_shared else torch.stack(list(tensors))).detach())

    @cached_property
    def _has_own_objective(self) -> bool:
        """Whether the client has both a penalty and a loss of its own, which may then share values."""
        hooks = own_hooks(self._client, Client) if "penalty" in self._spec.client_hooks else frozenset()
        return not hooks.isdisjoint({"loss", "predict"})

    @cached_property
    def _trainable(self) -> list[str]:
        return [name for name in trainable_names(self.jobs[0].start, self._client.model) if name not in self._frozen]

    @cached_property
    def _contexts(self) -> Contexts:
        is_read = self._penalty is None or not self._spec.client_hooks.isdisjoint({"loss", "adjust_gradients"})
        return Contexts(
            self._client.model, [(job.instruction, job.state) if is_read else ({}, {}) for job in self.jobs]
        )

    @cached_property
    def _mapped(self) -> VmapGradients:
        return VmapGradients(self._client, self._contexts, self._trainable, maps_penalty=self._penalty is None)

    def _replay(self) -> Gradients | None:
        model, loss = self._client.model, None
        if self._starts.keys() == set(model.names) and not self._has_own_objective:
            loss = output_loss(
                self._client, self._spec, lambda: self._contexts, lambda: model.visit(self._batches.sample())
            )
        if loss is None and (need := _replay_is_needed_for(model)):
            raise CannotBatch(f"the network has {need}, and the loss needs more of it than its outputs")
        return loss and replaying(model, loss, self._dropout())

    def _dropout(self) -> Dropout:
        return Dropout(self.jobs[0].data.rng(f"dropout {self.jobs[0].slot}"))

    def _quadratic_penalty(self) -> dict[str, Quadratic] | None:
        """Stack the jobs' quadratic penalties. None unless all are quadratic and differ only in their tensors."""
        # A pass that is not replayed might leave something behind for the penalty to read.
        is_apart = self._client.model.operations and not self._has_own_objective
        each = quadratic_penalties(self._client, self.jobs) if is_apart else None
        if each is None:
            return None
        penalty = {}
        for name in self._trainable:
            parts = [one[name] for one in each if name in one]
            if not parts:
                continue
            if len(parts) < len(each) or len({(one.pull, one.anchor is None, one.slope is None) for one in parts}) > 1:
                return None
            anchors, slopes = [one.anchor for one in parts], [one.slope for one in parts]
            is_start = all(anchor is job.start[name] for anchor, job in zip(anchors, self.jobs, strict=True))
            anchor = self._starts[name] if is_start else self._if_any(anchors)
            penalty[name] = Quadratic(parts[0].pull, anchor, self._if_any(slopes))
        return penalty

    def _if_any(self, tensors: list[Tensor | None]) -> Tensor | None:
        return None if tensors[0] is None else self._together(cast(list[Tensor], tensors))

    def _low_rank(self, name: str, inputs: int | None) -> LowRank | None:
        """Return a matrix in low-rank form, if its update rule allows that form and the form is faster."""
        starts, train, batches = self._starts[name], self._client.train, self._batches
        if not inputs or self._penalty is None or train.optimizer != "sgd" or name in self._frozen or len(starts) > 1:
            return None
        part = self._penalty.get(name, Quadratic())
        is_linear = part.slope is None and (part.anchor is None or part.anchor is starts)
        if not is_linear or (train.clip_norm and name in self._penalty):
            return None
        if not LowRank.pays(starts[0], batches.usual_rows * inputs):
            return None
        decay, pull = (train.weight_decay + part.pull, 0.0) if part.anchor is None else (train.weight_decay, part.pull)
        factors = sgd_factors(int(batches.steps[0]), self._lr, train.momentum, train.nesterov, decay, pull)
        return self._factored(name, batches.most_rows * inputs, factors)

    def _factored(self, name: str, rows: int, factors: NDArray[np.float64] | None) -> LowRank:
        return LowRank(self._starts[name][0], len(self.jobs), rows, factors)

    def _train(self, source: Gradients) -> list[float]:
        optimizer = BatchedOptimizer(self._weights, self._client.train, self._lr, self._penalty or {})
        stacks = cast(Weights, self._weights)  # the low-rank form is not used with a penalty of another kind
        losses = []
        with torch.enable_grad():
            for batch, scale in self._batches:
                of_rows, found = source.gradients(self._weights, self._client.model.visit(batch), scale)
                gradients = {name: gradient for name, gradient in found.items() if name not in self._frozen}
                more = self._mapped.penalty_gradients(stacks, len(scale)) if self._penalty is None else None
                optimizer.step(gradients, scale.shape[0], more)
                losses.append(of_rows)
        return self._batches.mean_losses(losses)


class _SteeredCohort(Cohort):
    def _low_rank(self, name: str, inputs: int | None) -> None:
        """No layer is kept in low-rank form, because the client's hooks read whole tensors."""

    def _train(self, source: Gradients) -> list[float]:
        client = cast(SteeredClient, self._client)
        return super()._train(SteeredGradients(client, self._contexts, self._trainable, source.gradients))

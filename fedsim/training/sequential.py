"""One client's training at a time."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fedsim.common.parts import Parts, Weights, map_tensors, own
from fedsim.common.randomness import forward_pass
from fedsim.core.client import Client, Trained, Trainer, TrainJob
from fedsim.core.spec import EACH_STEP_HOOKS, STEP_HOOKS, MethodSpec
from fedsim.data.federated import Rows
from fedsim.models.accelerator import moved
from fedsim.models.estimator import Estimator
from fedsim.training.channels_last import convolving, laid_out, shows_weights
from fedsim.training.minibatches import batches
from fedsim.training.optimizers import Unwrapped, optimizing, trainable_names


class SequentialTrainer(Trainer):
    """One client after another, with torch's own optimisers. The other trainers are tested against it."""

    cpu_reason: str | None = None
    """Why this trainer does not use the accelerator."""

    def __init__(self, spec: MethodSpec) -> None:
        self.spec = spec

    def train(self, client: Client, jobs: Sequence[TrainJob]) -> list[Trained]:
        return [self._train(client, job) for job in jobs]

    def _train(self, client: Client, job: TrainJob) -> Trained:
        """The trained weights and the state end on the device where the job's start is."""
        model, settings, lr = client.model, client.train.with_steps(job.steps), client.train.lr_in(job.data.round)
        hooks, visits = self.spec.client_hooks, not (self.cpu_reason or model.accelerator.is_cpu)
        kernels = frozenset() if self.cpu_reason or shows_weights(client, self.spec) else model.channels_last
        weights, there = laid_out(job.start, kernels), job
        names = [name for name in trainable_names(weights, model) if name not in job.frozen]
        groups = client.parameter_groups(names, lr, job.instruction)
        if visits:
            weights, there = model.visit(weights), replace(job, data=job.data.gathering_from(model.resident))
            if not hooks.isdisjoint(EACH_STEP_HOOKS):
                instruction, state = model.visit((job.instruction, job.state))
                there = replace(there, instruction=instruction, state=state)
        with model.holding(weights) as weights:
            with model.training(), optimizing(weights, settings, there.state, lr, groups, job.slot) as optimizer:
                steps, loss = self._descend(client, weights, optimizer, there)
            for name in names:  # so that the copies below can take the gradients' memory
                weights[name].grad = None
            trained = {name: one.detach().contiguous().to(job.start[name].device) for name, one in weights.items()}
        if visits and (settings.keep_optimizer or not hooks.isdisjoint(STEP_HOOKS)):
            _overwrite(job.state, moved(there.state, job.start[names[0]].device))
        return Trained(trained, steps, lr, loss, job.data)

    def _descend(self, client: Client, weights: Weights, optimizer: Optimizer, job: TrainJob) -> tuple[int, float]:
        planned = map(client.model.visit, batches(job.data, client.train.with_steps(job.steps)))
        stepping = Unwrapped(optimizer) if isinstance(client.train.optimizer, str) else optimizer
        return descend(client, weights, stepping, planned, job.instruction, job.state)


def _overwrite(state: Parts, changed: Parts) -> None:
    """In place at every depth, because the caller may hold on to a dict within the state."""
    for key in state.keys() - changed.keys():
        del state[key]
    for key, value in changed.items():
        if type(value) is dict and type(state.get(key)) is dict:
            _overwrite(state[key], value)
        else:
            state[key] = value


class PartialFitTrainer(Trainer):
    """A scikit-learn estimator has its own batches and step sizes, so it gets a whole epoch at a time."""

    def unsupported(self, client: Client) -> str | None:
        return None if isinstance(client.model.module, Estimator) else "the model has no partial_fit"

    def train(self, client: Client, jobs: Sequence[TrainJob]) -> Iterator[Trained]:
        estimator = cast(Estimator, client.model.module)
        for job in jobs:
            rows, seed = job.data.train, int(job.data.rng("estimator").integers(2**31))
            epochs = list(batches(job.data, client.train.model_copy(update={"batch_size": "full"})))
            weights = estimator.fit(job.start, [(epoch.x, epoch.y) for epoch in epochs], seed)
            loss = client.model.criterion(client.predict(weights, rows.x), rows.y).mean().item()
            yield Trained(weights, len(epochs), 0.0, loss, job.data)


def descend(
    client: Client,
    weights: Weights,
    optimizer: Optimizer | Unwrapped,
    batches: Iterable[Rows],
    instruction: Parts,
    state: Parts,
) -> tuple[int, float]:
    """Take one optimiser step on the client's loss and penalty for each batch.

    Call it inside an `optimizing` block. It also runs the client's `adjust_gradients` and `after_each_step` hooks.

    Args:
        client: The client whose hooks define a step.
        weights: The tensors that the optimiser changes, with the rest of the model's weights.
        optimizer: The optimiser.
        batches: At least one batch.
        instruction: Passed to the hooks.
        state: Passed to the hooks.

    Returns:
        The number of steps, and the mean loss over the rows, without the penalty.
    """
    passes = convolving(client.model, weights)
    adjusts, acts_after = _replaces(client, "adjust_gradients"), _replaces(client, "after_each_step")
    steps, rows, total = 0, 0, 0.0
    for batch in batches:
        optimizer.zero_grad()
        with passes():
            total += _backward(client, weights, batch, instruction, state)
        if adjusts:
            adjusted = client.adjust_gradients(_gradients(weights), weights, batch, instruction, state)
            for name, gradient in adjusted.items():
                weights[name].grad = gradient
        optimizer.step()
        if acts_after:
            with torch.no_grad():
                client.after_each_step(weights, instruction, state)
        steps, rows = steps + 1, rows + len(batch)
    return steps, total / rows


def _replaces(client: Client, hook: str) -> bool:
    return getattr(getattr(client, hook), "__func__", None) is not getattr(Client, hook)


def gradients_at(client: Client, weights: Weights, batch: Rows, instruction: Parts, state: Parts) -> Weights:
    """Compute the gradients of a client's mean loss on a batch, plus its penalty, at any weights.

    It works on a copy, so the weights and BatchNorm's statistics are not changed.

    Args:
        client: The client whose `loss` and `penalty` are differentiated.
        weights: All of the model's weights.
        batch: The rows.
        instruction: Passed to the two hooks.
        state: Passed to the two hooks.

    Returns:
        The gradient of each trainable tensor that the loss or the penalty depends on, by name.

    Examples:
        >>> import fedsim
        >>> class AtReceived(fedsim.Client):
        ...     def adjust_gradients(self, gradients, weights, batch, instruction, state):
        ...         return fedsim.gradients_at(self, instruction["weights"], batch, instruction, state)
    """
    with client.model.holding(map_tensors(own, weights)) as copies:
        for name in trainable_names(copies, client.model):
            copies[name].requires_grad_()
        _backward(client, copies, batch, instruction, state)
        return _gradients(copies)


def _backward(client: Client, weights: Weights, batch: Rows, instruction: Parts, state: Parts) -> float:
    """Add to each tensor's `grad`, and give the sum of the rows' losses."""
    total = 0.0
    for number, part in enumerate(_parts(batch, client.train.micro_batch)):
        rows = len(part)
        with torch.enable_grad(), _tolerating_one_row(client.model.module) if rows == 1 else nullcontext():
            with forward_pass():
                loss = client.loss(weights, part, instruction, state).mean()
            penalty = None if number else client.penalty(weights, instruction, state)
            share = loss if part is batch else loss * (rows / len(batch))
            (share if penalty is None else share + penalty).backward()
        total += loss.item() * rows
    return total


def _gradients(weights: Weights) -> Weights:
    return {name: tensor.grad for name, tensor in weights.items() if tensor.grad is not None}


def _parts(batch: Rows, size: int | None) -> list[Rows]:
    if size is None or size >= len(batch):
        return [batch]
    return [batch.take(indices) for indices in torch.arange(len(batch)).split(size)]


def _tolerating_one_row(module: nn.Module) -> ExitStack:
    """One value has no variance, so a BatchNorm that gets only one uses its running statistics for that step."""

    def choose_mode(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        norm.train(inputs[0].numel() > inputs[0].shape[1])

    undo = ExitStack()
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d) and layer.training:
            undo.callback(layer.train)
            undo.enter_context(layer.register_forward_pre_hook(choose_mode))
    return undo

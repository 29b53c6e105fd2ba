"""One client's training, with torch's own optimisers. The batched path is tested against this."""

import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from fedsim.data.rows import ClientData, Rows
from fedsim.models.accelerator import CPU, Accelerator, moved
from fedsim.models.estimator import Estimator
from fedsim.models.model import Model
from fedsim.parts import Parts, Weights
from fedsim.randomness import forward_pass
from fedsim.scenario.schema import TrainSettings
from fedsim.training.batches import PADDING, count_steps, plan_batches, plan_variations, vary
from fedsim.training.channels_last import laid_out
from fedsim.training.optimizing import AFRESH, optimizing
from fedsim.training.patches import using_patches
from fedsim.training.private import SealedData, train_privately

if TYPE_CHECKING:
    from fedsim.base.client import Client

logger = logging.getLogger("fedsim")


@dataclass(frozen=True)
class Trained:
    """The outcome of one client's local training."""

    weights: Weights
    steps: int
    lr: float
    loss: float
    """The mean over every row seen, without the penalty. DP-SGD gives NaN."""
    data: ClientData


def trainable_names(start: Weights, model: Model) -> list[str]:
    """The model's parameters, and any tensors of its own that a client has added."""
    if missing := [name for name in model.names if name not in start]:
        raise LookupError(f"the weights to train lack {missing[0]!r}; send it, or add it in the client's `begin`")
    return [name for name, tensor in start.items() if name not in model.buffers and tensor.is_floating_point()]


def say_if_on_cpu(model: Model, settings: TrainSettings, is_sealed: bool) -> None:
    """Warn where a run has an accelerator that its training will not use."""
    if not (model.accelerator.is_cpu or model.packaged) and (reason := _keeps_to_cpu(settings, is_sealed)):
        logger.warning("Training on the CPU and only scoring on %s, because %s.", model.accelerator.device, reason)


def _keeps_to_cpu(settings: TrainSettings, is_sealed: bool) -> str | None:
    if is_sealed:
        return "DP-SGD draws its noise there"
    return "train.keep_optimizer keeps the optimiser's state there" if settings.keep_optimizer else None


def train(
    client: "Client",
    instruction: Parts,
    state: Parts,
    data: ClientData,
    steps: int | None = None,
    slot: str = "",
    keeper: Parts | None = None,
) -> Trained:
    """`steps` replaces the scenario's own number of epochs or steps.

    Of several trainings in a round, each names a `slot` for a kept optimiser, which lies in `keeper` or else `state`.
    """
    settings = client.train.with_steps(steps)
    visits = not _keeps_to_cpu(settings, isinstance(data, SealedData))
    weights = laid_out(client.begin(instruction, state), client.model.channels_last if visits else frozenset())
    module, lr = client.model.module, client.train.lr_in(data.round)
    if isinstance(module, Estimator):
        return _fit_estimator(client, module, weights, data)
    visit = client.model.visit if visits else Accelerator().put
    weights = visit(weights)
    groups = client.parameter_groups(trainable_names(weights, client.model), lr, instruction)
    keeper = {} if AFRESH in instruction else state if keeper is None else keeper
    with client.model.training(), optimizing(weights, settings, keeper, lr, groups, slot) as optimizer:
        if isinstance(data, SealedData):
            steps, loss = count_steps(len(data.train), settings), math.nan
            train_privately(client, weights, optimizer, steps, instruction, state, data)
        else:
            context = visit((instruction, state)) if client.overrides("loss", "penalty") else (instruction, state)
            steps, loss = descend(client, weights, optimizer, map(visit, batches(data, settings)), *context)
    optimizer.zero_grad()  # so that the copies below can take the gradients' memory
    trained = {name: tensor.detach().contiguous() for name, tensor in weights.items()}
    return Trained(moved(trained, CPU), steps, lr, loss, data)


def descend(
    client: "Client",
    weights: Weights,
    optimizer: torch.optim.Optimizer,
    batches: Iterable[Rows],
    instruction: Parts,
    state: Parts,
) -> tuple[int, float]:
    """A step on the client's loss for each batch, inside `optimizing`. It gives the steps and the mean loss."""
    module, settings = client.model.module, client.train
    patches = using_patches(weights[name] for name in client.model.channels_last)
    steps, rows, total = 0, 0, 0.0
    for batch in batches:
        optimizer.zero_grad()
        for number, part in enumerate(_parts(batch, settings.micro_batch)):
            with torch.enable_grad(), _tolerating_one_row(module, part), patches:
                with forward_pass():
                    loss = client.loss(weights, part, instruction, state).mean()
                penalty = None if number else client.penalty(weights, instruction, state)
                share = loss if part is batch else loss * (len(part) / len(batch))
                (share if penalty is None else share + penalty).backward()
            total += loss.item() * len(part)
        optimizer.step()
        steps, rows = steps + 1, rows + len(batch)
    return steps, total / rows


def _parts(batch: Rows, size: int | None) -> list[Rows]:
    if size is None or size >= len(batch):
        return [batch]
    return [batch.take(places) for places in torch.arange(len(batch)).split(size)]


def batches(data: ClientData, settings: TrainSettings) -> Iterator[Rows]:
    """Those of one round, in order."""
    plan = plan_batches(np.arange(len(data.train)), data, settings)
    variations = plan_variations(plan, data) if data.augment else plan
    for rows, numbers in zip(plan, variations, strict=True):
        batch = data.train.take(rows[rows != PADDING])
        yield replace(batch, x=vary(batch, numbers[: len(batch)], data.augment).x) if data.augment else batch


def _tolerating_one_row(module: nn.Module, batch: Rows) -> ExitStack:
    """One value has no variance, so a BatchNorm that gets only one uses its running statistics for that step."""

    def choose_mode(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        norm.train(inputs[0].numel() > inputs[0].shape[1])

    undo = ExitStack()
    for layer in module.modules() if len(batch) == 1 else ():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d) and layer.training:
            undo.callback(layer.train)
            undo.enter_context(layer.register_forward_pre_hook(choose_mode))
    return undo


def _fit_estimator(client: "Client", module: Estimator, start: Weights, data: ClientData) -> Trained:
    """An estimator has its own batches and step sizes, so it gets a whole epoch at a time."""
    epochs = list(batches(data, client.train.model_copy(update={"batch_size": "full"})))
    weights = module.fit(start, [(rows.x, rows.y) for rows in epochs], int(data.rng("estimator").integers(2**31)))
    loss = client.model.criterion(client.predict(weights, data.train.x), data.train.y).mean().item()
    return Trained(weights, len(epochs), 0.0, loss, data)

"""Choosing the path, the chunk, the threads and the workers for a run."""

import math
import os
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fedsim.base.client import Client
from fedsim.data.partition import Partition
from fedsim.data.rows import Indices
from fedsim.errors import blaming
from fedsim.models.estimator import Estimator
from fedsim.models.model import Model
from fedsim.models.recording import record
from fedsim.parts import map_tensors, own, part_bytes
from fedsim.randomness import globals_position, keyed_globals
from fedsim.runtimes import RAY
from fedsim.runtimes.conduct import conduct_of
from fedsim.scenario.schema import RuntimeSettings
from fedsim.training.batched import steps_add_up
from fedsim.training.batches import count_steps
from fedsim.training.channels_last import find_kernels
from fedsim.training.low_rank import LowRank
from fedsim.training.replay import Replay

# Constants, not read from the machine: the chunk decides the order of sums, and so the model's hash.
_CHUNK_BYTES = 48 * 1024**2  # with values counted as below, about what a last cache holds
_PASSES_OVER_VALUES = 3  # a step touches its activations that much more often than its weights
_UNEVEN = 0.25  # a spread of the clients' sizes, over their mean
_LARGEST_CHUNK = 128
_ACCELERATOR_SCALE = 128
_PACKAGED_CHUNK = 8
_WORTH_SHARING = 4  # clients in one pass of a packaged network
_BYTES_PER_WORKER = 8 * 1024**2  # below this, clients that train one at a time would wait for the interpreter
_BYTES_PER_THREAD = 1024**2
_MOST_RECORDED = 256


@dataclass(frozen=True)
class Plan:
    chunk: int
    threads: int
    workers: int
    is_batched: bool
    obstacle: str | None
    """Why the clients cannot be batched, where the scenario asked for that."""


@dataclass(frozen=True)
class _Survey:
    """What one training pass shows of a model."""

    bytes_per_row: int = 0
    draws: bool = False
    keeps_statistics: bool = False


def make_plan(settings: RuntimeSettings, client: Client, partition: Partition, cohort: int) -> Plan:
    """Fill in each `auto`, and record the model's operations. Neither chunk nor threads depend on the workers."""
    model, rows = client.model, partition.dataset.train.x
    survey = _survey(model, rows[[0, -1]])
    batch_rows = client.train.batch_rows(int(partition.train.sizes.max()))
    is_wanted = settings.name in ("local", RAY) and settings.vectorize
    obstacle = _obstacle(client, survey) or _packaged_obstacle(client, rows, batch_rows) if is_wanted else None
    is_batched = is_wanted and obstacle is None
    if is_batched and model.parameters and not model.packaged:
        with model.training():
            model.operations = record(model.module, model.parameters, rows[0], min(batch_rows, _MOST_RECORDED))
    model.channels_last = find_kernels(client, rows[[0, -1]])

    sizes = partition.train.sizes
    weight_bytes, value_bytes = _weight_bytes(client, sizes), batch_rows * survey.bytes_per_row
    client_bytes, chunk = weight_bytes + value_bytes, settings.chunk
    step_bytes = max(weight_bytes + _PASSES_OVER_VALUES * value_bytes, 1)
    if chunk == "auto":
        is_uneven = sizes.std() > _UNEVEN * sizes.mean()
        chunk = _chunk(model, step_bytes, cohort, is_uneven)

    is_long = is_wanted and client_bytes >= _BYTES_PER_WORKER and not client.overrides("work")
    suits_threads = (is_batched or is_long) and not survey.draws and model.accelerator.is_cpu
    # Ray's workers are processes, which share neither the interpreter nor the global generators.
    side_by_side = math.ceil(cohort / chunk) if settings.name == RAY or suits_threads else 1
    useful = client_bytes * (min(chunk, cohort) if is_batched else 1) // _BYTES_PER_THREAD
    if client.overrides("work") or model.packaged:
        useful = cores()  # its size is unknown
    # Workers whose torch calls are this short would queue for the interpreter, so threads get the cores first.
    is_brief = is_batched and settings.name != RAY and step_bytes * _LARGEST_CHUNK <= _CHUNK_BYTES
    free = cores() if is_brief else cores() // side_by_side
    threads = max(min(free, useful), 1) if settings.threads == "auto" else settings.threads
    workers = max(min(cores() // threads, side_by_side), 1) if settings.workers == "auto" else settings.workers
    return Plan(chunk, threads, workers, is_batched, obstacle)


def _chunk(model: Model, client_bytes: int, cohort: int, is_uneven: bool) -> int:
    """Equal chunks that fit the cache. Several come in an even number, which leaves no worker of two idle.

    Of two chunks of uneven clients, the first would have most of the rows. Four can be shared out fairly.
    """
    scale = 1 if model.accelerator.is_cpu else _ACCELERATOR_SCALE
    most = _PACKAGED_CHUNK * min(scale, 8) if model.packaged else _LARGEST_CHUNK * min(scale, 16)
    chunks = math.ceil(cohort / min(max(_CHUNK_BYTES * scale // client_bytes, 1), most))
    if chunks > 1 and not model.packaged:
        chunks = max(chunks + chunks % 2, 4 if is_uneven else 2)
    return math.ceil(cohort / chunks)


def _weight_bytes(client: Client, sizes: Indices) -> int:
    """Of the average client, with each matrix in the form that it will train in."""
    model, weights, train = client.model, client.model.initial_weights(), client.train
    total = part_bytes("", weights)
    if model.operations and steps_add_up(client):
        # The form is chosen for the client that the average row belongs to.
        means = math.ceil(sizes.mean()), math.ceil(np.average(sizes, weights=sizes))
        seen, usually_seen = (count_steps(rows, train) * train.batch_rows(rows) for rows in means)
        for name, inputs in Replay(model, model.operations).matrices.items():
            if LowRank.pays(matrix := weights[name], usually_seen * inputs):
                factors = seen * inputs * sum(matrix.shape) * matrix.element_size()
                total += factors // 2 - matrix.nbytes  # they grow from nothing, so a step reads half of them
    return total


def _packaged_obstacle(client: Client, rows: Tensor, batch_rows: int) -> str | None:
    if (network := client.model.packaged) is None:
        return None
    if own_hook := next(filter(client.overrides, ("loss", "penalty", "predict")), None):
        return f"{type(client).__name__} has its own `{own_hook}`"
    tokens = batch_rows * network.lengths(rows).float().mean()
    is_small = _WORTH_SHARING * tokens <= network.tokens_in_a_pass
    return network.obstacle or (None if is_small else "one client's batch keeps the backbone busy")


def _obstacle(client: Client, survey: _Survey) -> str | None:
    if client.train.keep_optimizer:
        return "train.keep_optimizer gives each client an optimiser of its own"
    if not isinstance(client.train.optimizer, str):
        return f"the optimiser {client.train.optimizer.name} has no batched form"
    if client.train.micro_batch:
        return "train.micro_batch limits the rows in memory"
    conduct = conduct_of(client)
    if conduct and (conduct.obstacle or client.works_together):
        return conduct.obstacle or "each reply is encoded on its own"
    if client.works_together:
        return None
    if own_hook := next(filter(client.overrides, ("work", "parameter_groups")), None):
        return f"{type(client).__name__} has its own `{own_hook}`"
    if client.as_written:
        return f"{type(client).__name__} reads its rows as written"
    if isinstance(client.model.module, Estimator):
        return "a scikit-learn estimator fits itself"
    if any(isinstance(layer, nn.RNNBase) for layer in client.model.module.modules()):
        return "torch cannot batch a recurrent layer over its weights"
    return "the model updates buffers from each batch, as BatchNorm does" if survey.keeps_statistics else None


def _survey(model: Model, two_rows: Tensor) -> _Survey:
    if not model.names or model.packaged:
        return _Survey(draws=model.packaged is not None)
    values = [two_rows[0].numel()]

    def count(module: nn.Module, inputs: object, output: object) -> None:
        values.append(output.numel() // 2 if isinstance(output, Tensor) else 0)

    before = dict(model.module.named_buffers())
    buffers = map_tensors(own, before)
    hooks = [layer.register_forward_hook(count) for layer in model.module.modules() if not list(layer.children())]
    with blaming("model", "a training pass"), keyed_globals(0, "survey"), torch.no_grad(), model.training():
        position = globals_position()
        torch.func.functional_call(model.module, buffers, (two_rows,))
        draws = globals_position() != position
    for hook in hooks:
        hook.remove()
    is_changed = any(not torch.equal(buffers[name], before[name]) for name in before)
    return _Survey(sum(values) * two_rows.element_size(), draws, is_changed)


def cores() -> int:
    """The cores that this run may use. Job schedulers grant theirs through affinity or OMP_NUM_THREADS."""
    granted = os.environ.get("OMP_NUM_THREADS", "")
    if granted.isdecimal() and int(granted):
        return int(granted)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

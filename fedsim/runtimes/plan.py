"""Choosing the path, the chunk, the threads and the workers for a run."""

import ctypes
import logging
import math
import os
import platform
import sys
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np
import torch
from torch import Generator, Tensor, nn

from fedsim.common.cores import cores
from fedsim.common.errors import blaming
from fedsim.common.parts import map_tensors, own, part_bytes
from fedsim.common.randomness import globals_position, keyed_globals, keyed_thread, thread_generator
from fedsim.common.registry import RAY
from fedsim.core.client import Client, Trainer
from fedsim.core.low_rank import LowRank
from fedsim.core.spec import MethodSpec
from fedsim.data.examples import LazyRows
from fedsim.data.federated import FederatedData
from fedsim.data.indices import Indices
from fedsim.models.accelerator import devices_of
from fedsim.models.model import Model
from fedsim.models.modules import call_with, hookable
from fedsim.models.pretrained.base import PretrainedModel
from fedsim.models.recording import record
from fedsim.runtimes.linear_round import may_be_traced
from fedsim.scenario.schema import RuntimeSettings
from fedsim.tasks.own import OwnTask
from fedsim.training.batched import BatchedTrainer
from fedsim.training.channels_last import find_kernels
from fedsim.training.minibatches import count_steps
from fedsim.training.private_cohort import PrivateTrainer, bytes_of_each_row
from fedsim.training.row_gradients import GRADIENT_BYTES
from fedsim.training.sequential import SequentialTrainer
from fedsim.training.shared_backbone import SharedBackboneTrainer
from fedsim.training.thread_dropout import dropping_by_thread
from fedsim.transforms.example_level import DP_SGD
from fedsim.transforms.transform import CLIENT_HOOKS

logger = logging.getLogger("fedsim")

# Constants, not read from the machine: the chunk decides the order of sums, and so the model's hash.
_CHUNK_BYTES = 48 * 1024**2  # with values counted as below, about what a last cache holds
_PASSES_OVER_VALUES = 3  # a step touches its activations that much more often than its weights
_VALUES_OF_A_STATE = 8  # a recurrent layer keeps its gates and its cell too
_STEPS_FOR_EACH_READING = 4  # of a state that a traced round leaves where it is
_UNEVEN = 0.25  # a spread of the clients' sizes, over their mean
_LARGEST_CHUNK = 128
_ACCELERATOR_SCALE = 128
_PRETRAINED_CHUNK = 8
_WORTH_SHARING = 4  # clients in one pass of a pretrained network
_BYTES_PER_WORKER = 512 * 1024  # below this, clients that train one at a time would wait for the interpreter
_STEPS_PER_WORKER = 64  # from here on, such clients are worth a process whatever their size
_BYTES_PER_THREAD = {True: 1024**2, False: 384 * 1024}  # by whether the clients are batched
_MOST_RECORDED = 256
_IS_LINUX = sys.platform == "linux" and hasattr(os, "memfd_create")  # a Python built for an old glibc lacks it


@dataclass(frozen=True)
class Plan:
    chunk: int
    threads: int
    workers: int
    trainer: Trainer | None
    """What trains a chunk of clients together, unless the client does that itself. None where each trains alone."""
    fallback_reason: str | None
    """Why the clients cannot be batched, where the scenario asked for that."""
    may_fork: bool = False
    """Whether local workers may train in processes of their own."""
    may_use_threads: bool = True
    """Whether they may be threads for all else. It is False where only processes make several workers safe."""

    @cached_property
    def is_batched(self) -> bool:
        return self.trainer is not None


@dataclass(frozen=True)
class _Survey:
    """What one training pass shows of a model."""

    bytes_per_row: int = 0
    draws: bool = False
    """From a global generator. A replay has its own."""
    draws_beside_dropout: bool = False
    """Other than in its dropout layers, to which a thread gives a generator of its own."""
    reads_draw: bool = False
    """Whether reading the rows may."""
    keeps_statistics: bool = False
    rows_reason: str | None = None
    """Why the rows of several clients cannot be read as one batch."""


def make_plan(
    settings: RuntimeSettings, client: Client, spec: MethodSpec, has_transforms: bool, data: FederatedData, cohort: int
) -> Plan:
    """Fill in each `auto`, and record the model's operations. Neither chunk nor threads depend on the workers."""
    model, sizes, has_own_work = client.model, data.sizes["train"], "work" in spec.client_hooks
    batch_rows, is_private = client.train.batch_rows(int(sizes.max())), DP_SGD in spec.transform_hooks
    is_wanted = settings.name in ("local", RAY) and settings.vectorize and not spec.has_opaque_loop
    survey = _study(client, spec, data, batch_rows, records=is_wanted or is_private)
    row_gradients = batch_rows * bytes_of_each_row(model) if is_private and model.operations else 0
    reason = _fallback_reason(client, spec, survey, has_transforms, row_gradients) if is_wanted else None
    if is_wanted and model.pretrained:
        reason = reason or _backbone_reason(model.pretrained, spec, data.splits[0].held.x, batch_rows)
    if not (is_batched := is_wanted and reason is None):
        _say_if_on_the_cpu(client)

    weight_bytes = _weight_bytes(client, spec, sizes, is_batched) + row_gradients * is_batched
    value_bytes = batch_rows * survey.bytes_per_row
    client_bytes, chunk = weight_bytes + value_bytes, settings.chunk
    step_bytes = max(weight_bytes + _PASSES_OVER_VALUES * value_bytes, 1)
    is_size_known = not (has_own_work or model.pretrained)
    is_long = is_size_known and client_bytes >= _BYTES_PER_WORKER
    is_spread = settings.device == "auto" and settings.name == "local" and not model.pretrained  # it has one backbone
    gpus = len(devices_of(model.accelerator.device)) if is_spread else 1
    if chunk == "auto":
        chunk = _chunk(model, step_bytes, cohort, is_batched, is_uneven=sizes.std() > _UNEVEN * sizes.mean())
        if is_batched and not is_private and weight_bytes < value_bytes <= _CHUNK_BYTES:
            chunk = max(chunk, min(cohort // 2, 2))  # one client already overflows the cache, and two share the calls
        # Two workers do better than two threads, unless a step is a few large products.
        has_many_steps = is_size_known and count_steps(int(sizes.max()), client.train) >= _STEPS_PER_WORKER
        is_halved = model.accelerator.is_cpu and (is_long and is_private if is_batched else is_long or has_many_steps)
        chunk = min(chunk, math.ceil(cohort / max(gpus, 1 + is_halved)))

    # Batches that are not replayed, and DP-SGD's rows, go through `vmap`, whose dropout takes no generator.
    network_draws = survey.draws and not model.operations if is_batched or is_private else survey.draws_beside_dropout
    draws = survey.reads_draw or network_draws
    suits_threads = (is_batched or (is_wanted and is_long)) and not draws and model.accelerator.is_cpu
    may_fork = settings.name == "local" and settings.vectorize and _may_fork(client, spec, survey, is_batched)
    # Processes, such as Ray's, share neither the interpreter nor the global generators.
    side_by_side = math.ceil(cohort / chunk) if settings.name == RAY or may_fork or suits_threads else 1
    useful = client_bytes * (min(chunk, cohort) if is_batched else 1) // _BYTES_PER_THREAD[is_batched]
    if not is_size_known:
        useful = cores()
    # Workers whose torch calls are this short would queue for the interpreter, so threads get the cores first.
    is_brief = is_batched and settings.name != RAY and step_bytes * _LARGEST_CHUNK <= _CHUNK_BYTES
    free = cores() if is_brief else cores() // side_by_side
    threads = max(min(free, useful), 1) if settings.threads == "auto" else settings.threads
    most_workers = min(gpus, math.ceil(cohort / chunk)) if gpus > 1 else min(cores() // threads, side_by_side)
    workers = max(most_workers, 1) if settings.workers == "auto" else settings.workers
    trainer = _trainer(client, spec) if is_batched else None
    return Plan(chunk, threads, workers, trainer, reason, may_fork, may_use_threads=suits_threads or not may_fork)


def _may_fork(client: Client, spec: MethodSpec, survey: _Survey, is_batched: bool) -> bool:
    """Whether forking is safe, changes nothing that the user's code does, and is worth the messages."""
    model, transforms = client.model, spec.transform_hooks
    # Where there is a GPU, autograd has threads of its own, and refuses to run after a fork.
    is_safe = _IS_LINUX and model.accelerator.is_cpu and not (torch.cuda.is_available() or model.pretrained)
    has_states = client.train.keep_optimizer or not spec.client_hooks.isdisjoint({"reply", "work"})
    has_own_halves = any(hooks & CLIENT_HOOKS for name, hooks in transforms.items() if name != DP_SGD)
    # In a fork, the user's code would neither see a global variable change nor be able to change one.
    is_replayed = is_batched and bool(model.operations) and not (survey.reads_draw or isinstance(model.task, OwnTask))
    is_pure = spec.has_pure_code or (spec.has_pure_hooks and is_replayed)
    return is_safe and is_pure and not (has_states or has_own_halves)


def _study(client: Client, spec: MethodSpec, data: FederatedData, batch_rows: int, records: bool) -> _Survey:
    """Try the model out, and tell it what the trainers need to know."""
    model = client.model
    survey = _survey(model, data)
    model.keeps_statistics = survey.keeps_statistics
    if (two_rows := _two_rows(model, data)) is not None:
        model.channels_last = find_kernels(client, spec, two_rows)
    if records and model.parameters and not model.pretrained and (row := _one_row(model, data)) is not None:
        with model.training():
            model.operations = record(model.module, model.names, row, min(batch_rows, _MOST_RECORDED))
    return survey


def _trainer(client: Client, spec: MethodSpec) -> Trainer:
    if client.model.pretrained:
        return SharedBackboneTrainer()
    return PrivateTrainer(spec) if DP_SGD in spec.transform_hooks else BatchedTrainer(spec)


def _say_if_on_the_cpu(client: Client) -> None:
    trainer, model = client._trainer, client.model
    is_on_device = not (model.accelerator.is_cpu or model.pretrained)
    if is_on_device and isinstance(trainer, SequentialTrainer) and (reason := trainer.cpu_reason):
        logger.warning("Training on the CPU and only evaluating on %s, because %s.", model.accelerator.device, reason)


def _chunk(model: Model, client_bytes: int, cohort: int, is_batched: bool, is_uneven: bool) -> int:
    """Equal chunks that fit the cache. Several come in an even number, which leaves no worker of two idle.

    Of two chunks of uneven clients, the first would have most of the rows. Four can be shared out fairly.
    """
    scale = 1 if model.accelerator.is_cpu else _ACCELERATOR_SCALE
    most = _PRETRAINED_CHUNK * min(scale, 8) if model.pretrained else _LARGEST_CHUNK * min(scale, 16)

    def needed(room: int) -> int:
        return math.ceil(cohort / min(max(room // client_bytes, 1), most))

    if (chunks := needed(_CHUNK_BYTES * scale)) > 1 and not model.pretrained:
        if is_batched and model.accelerator.is_cpu:  # past the cache anyway, it pays to make fewer torch calls
            chunks = needed(2 * _CHUNK_BYTES)
        chunks = max(chunks + chunks % 2, 4 if is_uneven else 2)
    return math.ceil(cohort / chunks)


def _weight_bytes(client: Client, spec: MethodSpec, sizes: Indices, is_batched: bool) -> int:
    """Of the average client, with each matrix in the form that it will train in, and what the optimiser adds."""
    model, weights, train = client.model, client.model.initial_weights(), client.train
    if not is_batched or model.pretrained:
        return part_bytes("", weights)
    # A penalty that differs from client to client, as one with a state does, has a tensor for each of the weights.
    has_own_terms = spec.client_hooks >= {"penalty", "reply"} or DP_SGD in spec.transform_hooks
    copies = has_own_terms + (4 if train.optimizer != "sgd" else 3 if train.momentum else 1)
    total = copies * part_bytes("", weights)
    is_traced = may_be_traced(client, spec)
    if model.operations and train.optimizer == "sgd" and (is_traced or not has_own_terms):
        # The form is chosen for the client that the average row belongs to.
        means = math.ceil(sizes.mean()), math.ceil(np.average(sizes, weights=sizes))
        seen, usually_seen = (count_steps(rows, train) * train.batch_rows(rows) for rows in means)
        for name, inputs in model.operations.matrices.items():
            if LowRank.pays(matrix := weights[name], usually_seen * inputs):
                factors = seen * inputs * sum(matrix.shape) * matrix.element_size()
                total += factors // 2 - copies * matrix.nbytes  # they grow from nothing, so a step reads half of them
                total += is_traced * matrix.nbytes // _STEPS_FOR_EACH_READING
    return total


def _backbone_reason(network: PretrainedModel, spec: MethodSpec, rows: Tensor, batch_rows: int) -> str | None:
    is_small = _WORTH_SHARING * batch_rows * network.lengths(rows).float().mean() <= network.tokens_in_a_pass
    reason = spec.own_hook("loss", "penalty", "predict") or network.fallback_reason
    return reason or (None if is_small else "one client's batch keeps the backbone busy")


def _fallback_reason(
    client: Client, spec: MethodSpec, survey: _Survey, has_transforms: bool, row_gradients: int
) -> str | None:
    """Why the clients of a chunk cannot train together."""
    if client.train.keep_optimizer:
        return "train.keep_optimizer gives each client an optimiser of its own"
    if not isinstance(client.train.optimizer, str):
        return f"the optimiser {client.train.optimizer.name} has no batched form"
    if client.train.micro_batch:
        return "train.micro_batch limits the rows in memory"
    if DP_SGD in spec.transform_hooks:
        if reason := PrivateTrainer(spec).unsupported(client):
            return reason
        if row_gradients > GRADIENT_BYTES:
            return "under DP-SGD, the rows' own gradients of one batch fill the memory"
    if any("before_client" in hooks for name, hooks in spec.transform_hooks.items() if name != DP_SGD):
        return "a transform gives each client its own view of the rows"
    if spec.local_trainer:
        return f"{spec.client_class} has its own `local_trainer`"
    if survey.rows_reason:
        return survey.rows_reason
    if spec.works_together:
        return "each reply is encoded on its own" if has_transforms else None
    return spec.own_hook("work") or BatchedTrainer(spec).unsupported(client)


def _one_row(model: Model, data: FederatedData) -> Tensor | None:
    """None unless the inputs are one tensor, of one shape."""
    if (form := data.preparation.form) is None:
        return data.sample[0]
    return None if form.shape is None else model.blank_rows()[0]


def _two_rows(model: Model, data: FederatedData) -> Tensor | None:
    """None unless the module is known to take just one tensor, of one shape."""
    if (form := data.preparation.form) is None:
        return data.sample
    return None if form.shape is None or isinstance(model.task, OwnTask) else model.blank_rows()


def _survey(model: Model, data: FederatedData) -> _Survey:
    # The user's Dataset and transform may draw, and need not bear being read by several threads.
    lazy = next((rows for rows in data.splits if isinstance(rows, LazyRows)), None)
    rows_reason, form = None if lazy is None else lazy.examples.fallback_reason, data.preparation.form
    if not model.names or model.pretrained or (form and model.sample is None):
        draws = model.pretrained is not None
        return _Survey(0, draws, draws, reads_draw=form is not None, rows_reason=rows_reason)
    values = [math.prod(data.preparation.shape) if form else data.sample[0].numel()]

    def count(module: nn.Module, inputs: object, output: object) -> None:
        if isinstance(module, nn.RNNBase) and isinstance(output, tuple) and isinstance(output[0], Tensor):
            values.append(output[0].numel() // 2 * _VALUES_OF_A_STATE * module.num_layers)
        values.append(output.numel() // 2 if isinstance(output, Tensor) else 0)

    before = dict(model.module.named_buffers())
    buffers = map_tensors(own, before)
    hooks = [layer.register_forward_hook(count) for _, layer in hookable(model.module) if not list(layer.children())]
    with blaming("model", "a training pass"), keyed_globals(0, "survey"), torch.no_grad(), model.training():
        with keyed_thread(0, "survey"), dropping_by_thread(model.module):
            generator = cast(Generator, thread_generator())
            position, own_position = globals_position(), generator.get_state()
            call_with(model.module, buffers, model.exercise if form else lambda module: module(data.sample))
        draws_beside_dropout = globals_position() != position
        draws = draws_beside_dropout or not torch.equal(generator.get_state(), own_position)
    for hook in hooks:
        hook.remove()
    is_changed = any(not torch.equal(buffers[name], before[name]) for name in before)
    value_bytes = (
        model.module.get_parameter(model.parameters[0]).itemsize if form and model.parameters else data.sample.itemsize
    )
    return _Survey(sum(values) * value_bytes, draws, draws_beside_dropout, lazy is not None, is_changed, rows_reason)


_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_THREAD_HEAP = 64 * 1024**2


def tune_allocator(plan: Plan) -> None:
    """Have glibc reuse a step's memory, instead of mapping new pages for the next. Other systems are left alone."""
    torch.empty(31 * 1024**2, dtype=torch.uint8)  # once it has freed a block this large, it keeps smaller ones
    if plan.workers > 1 and platform.libc_ver()[0] == "glibc":
        # A thread that has trained a large network would give back all its pages, and fault them in for the next.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TOP_PAD, _THREAD_HEAP)
        # Any setting stops these two from adapting, so they get the values that the freed block has led to.
        mallopt(_M_MMAP_THRESHOLD, _THREAD_HEAP // 2)
        mallopt(_M_TRIM_THRESHOLD, _THREAD_HEAP)

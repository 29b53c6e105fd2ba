"""Building a `Model` from a scenario's `model` block, and trying it on the data's shape."""

import inspect
import logging
import math
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.common.errors import CODE_FAILURES, SettingError, blaming, describe
from fedsim.common.parts import map_tensors, own
from fedsim.common.randomness import keyed_globals
from fedsim.data.batch import call, leaves_of
from fedsim.data.federated import Rows
from fedsim.data.preprocessor import Preprocessor
from fedsim.data.tokens import Encoder
from fedsim.models.accelerator import CPU, Accelerator, choose_device
from fedsim.models.estimator import Estimator
from fedsim.models.model import Adapters, Model, Network
from fedsim.models.modules import call_with
from fedsim.models.networks import none
from fedsim.models.pretrained.base import Placement, PretrainedModel
from fedsim.scenario.options import parameters_of
from fedsim.scenario.plugins import Plugin
from fedsim.scenario.schema import RuntimeSettings
from fedsim.tasks import OWN, Task
from fedsim.tasks.own import LOSS, OwnTask

logger = logging.getLogger("fedsim")


def pretrained_class(plugin: Plugin) -> type[PretrainedModel] | None:
    target = plugin.code.target
    return target if inspect.isclass(target) and issubclass(target, PretrainedModel) else None


def encoder_of(plugin: Plugin) -> Encoder | None:
    pretrained = pretrained_class(plugin)
    with blaming("model", f"preparing the inputs of {plugin.code.name}"):
        return pretrained.make_encoder(plugin.arguments) if pretrained else None


class DoesNotFit(SettingError):
    """The model fails on the data's tensors."""


def build_model(
    plugin: Plugin,
    preparation: Preprocessor,
    seed: int,
    runtime: RuntimeSettings,
    cpu_reason: str | None = None,
    own_task: Task | None = None,
    sample: Rows | None = None,
) -> Model:
    """Build the scenario's model, and try it on the data's shape.

    Args:
        cpu_reason: Why the code around the network cannot run on an accelerator, if it cannot.
        sample: One of the user's own batches, if the data has them. What it shows is recorded in `preparation`.
    """
    form, name, dtype = preparation.form, plugin.code.name, getattr(torch, runtime.precision)
    shape = tuple(preparation.shape if form is None or form.shape is None else form.shape)
    if preparation.shape == [0] and plugin.code.target is not none:
        raise SettingError("model", f"{name} needs inputs, and no column is left but the time and the event. Add some.")
    facts = {"inputs": math.prod(shape), "outputs": preparation.make_task().outputs, "shape": shape}
    if not shape and (asked := sorted(parameters_of(plugin.code.target).keys() & {"inputs", "shape"})):
        raise SettingError(
            "model", f"{name} needs the `{asked[0]}` of a row, which this data does not fix. Name your own."
        )
    facts |= {"task": preparation.task, "encoder": encoder_of(plugin), "preparation": preparation}
    if own_task and pretrained_class(plugin):
        raise SettingError(
            "data.task", f"{name} has its own head and loss. Remove it, or load the model in your own file."
        )
    accelerator = Accelerator(choose_device(runtime), getattr(torch, runtime.autocast) if runtime.autocast else None)
    # A pretrained network moves its own tensors, whatever calls it.
    if cpu_reason and runtime.device == "auto" and not accelerator.is_cpu and not pretrained_class(plugin):
        logger.warning("Using the CPU and not %s, because %s.", accelerator.device, cpu_reason)
        accelerator.device = CPU
    with keyed_globals(seed, "initial weights"):
        model = _as_model(plugin.build(**facts, placement=Placement(dtype, accelerator.device)), name, preparation)
        with blaming("model", f"starting {name}"):
            model.bind(preparation, accelerator, dtype, own_task)
        if model.pretrained:
            return model
        model.sample = sample
        # A server or a stored run has no batch, and zeros do for one only under a task of ours.
        can_try = form is None or sample is not None or (form.shape is not None and preparation.task != OWN)
        if can_try and list(model.module.parameters()):
            if preparation.task == "generation":
                raise SettingError(
                    "model", "generation needs a language model. Use `pretrained`, with one that writes text."
                )
            _try_out(model, name)
        if not can_try:
            accelerator.device = CPU
        elif not accelerator.is_cpu and (error := _error_on_device(model)):
            if runtime.device != "auto":
                raise SettingError("runtime.device", f"{name} cannot use {runtime.device}: {error}. Set it to cpu.")
            if model.parameters:
                logger.warning("Using the CPU, because %s cannot use %s: %s.", name, accelerator.device, error)
            accelerator.device = CPU
    return model


def _as_model(built: Any, name: str, preparation: Preprocessor) -> Model:
    if isinstance(built, Model):
        return built
    if hasattr(built, "partial_fit"):
        if preparation.follow_up:
            raise SettingError("model", f"{name} is an estimator, which has no loss for survival. Use linear or mlp.")
        with blaming("model", f"fitting {name}"):
            built = Estimator(built, math.prod(preparation.shape), len(preparation.classes))
    if not isinstance(built, nn.Module):
        wanted = "a torch.nn.Module, a fedsim.Model, or an estimator with partial_fit"
        raise SettingError("model", f"{name} gave a {type(built).__name__}. Name {wanted}.")
    return Adapters(built) if isinstance(built, PretrainedModel) else Network(built)


def _error_on_device(model: Model) -> str | None:
    if not model.parameters or isinstance(model.module, Estimator):
        return "it is not a torch network"
    weights, task = model.visit(model.initial_weights()), model.task
    try:
        with torch.no_grad():
            if isinstance(task, OwnTask) and model.sample:
                model.as_module(weights, partial(_metric_names, task, model.visit(model.sample)))
            else:
                model(weights, model.visit(model.sample).x if model.sample else model.visit(model.blank_rows())).cpu()
    except CODE_FAILURES as error:
        return describe(error).rstrip(".")
    return None


def _try_out(model: Model, name: str) -> None:
    """Refuse a network that does not fit the data. This also gives lazy layers their sizes."""
    task, sample, module = model.task, model.sample, model.module.eval()
    if isinstance(task, OwnTask) and sample:
        with blaming("data.task", f"running it with {name} on a batch"), torch.no_grad():
            task.names[:] = [LOSS] if _has_loss_in_evaluation(model) else []
            task.names[:] = _metric_names(task, sample, module)
    else:
        x = sample.x if sample else model.blank_rows()
        on = f"a batch of shape {tuple(x.shape)}" if isinstance(x, Tensor) else "a batch"
        try:
            with blaming("model", f"running {name} on {on}"), torch.no_grad():
                outputs = task.scores_in(call(module, x))
        except SettingError as error:
            raise DoesNotFit("model", str(error).removeprefix("model: ")) from error
        if wanted := task.misfit(outputs, x if isinstance(x, Tensor) else torch.zeros(2)):
            raise DoesNotFit("model", f"{name} returns shape {tuple(outputs.shape)} for 2 rows. Return {wanted}.")
    with suppress(*CODE_FAILURES), keyed_globals(0, "survey"), torch.enable_grad(), model.in_mode_of_loss():
        outputs = model.as_module(model.initial_weights(), model.exercise)  # none of which needs a gradient
        model.has_other_references = any(getattr(leaf, "requires_grad", False) for leaf in leaves_of(outputs))
    if sample and model.preparation.form:
        model.preparation.form.layers = model.layers


def _has_loss_in_evaluation(model: Model) -> bool:
    """Whether the task has a loss in evaluation mode. An object detector has one only in training mode."""
    with suppress(*CODE_FAILURES):
        model.exercise(model.module)
        return True
    with model.training():
        call_with(model.module, map_tensors(own, dict(model.module.named_buffers())), model.exercise)
    return False


def _metric_names(task: OwnTask, sample: Rows, module: nn.Module) -> list[str]:
    """The names of a user's task's metrics, with the main metric first."""
    with task.summing() as sums:
        sums.add(found := task.metrics(module, sample.batch), len(sample))
    if (main := task.task.main_metric) and main not in found:
        raise ValueError(f"its main_metric is {main!r}, which `metrics` does not give")
    return sorted(found, key=lambda name: name != main)

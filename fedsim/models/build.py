"""From a scenario's `model` block to a `Model` that has been tried on the data's shape."""

import inspect
import logging
import math
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.common.errors import CODE_FAILURES, SettingError, blaming, describe
from fedsim.common.randomness import keyed_globals
from fedsim.data.preprocessor import Preprocessor
from fedsim.data.tokens import Encoder
from fedsim.models.accelerator import CPU, Accelerator, choose_device
from fedsim.models.estimator import Estimator
from fedsim.models.model import Adapters, Model, Network
from fedsim.models.pretrained.base import Placement, PretrainedModel
from fedsim.scenario.plugins import Plugin
from fedsim.scenario.schema import RuntimeSettings
from fedsim.tasks import Task

logger = logging.getLogger("fedsim")


def pretrained_class(plugin: Plugin) -> type[PretrainedModel] | None:
    target = plugin.code.target
    return target if inspect.isclass(target) and issubclass(target, PretrainedModel) else None


def encoder_of(plugin: Plugin) -> Encoder | None:
    pretrained = pretrained_class(plugin)
    with blaming("model", f"preparing the inputs of {plugin.code.name}"):
        return pretrained.make_encoder(plugin.arguments) if pretrained else None


def build_model(
    plugin: Plugin, preparation: Preprocessor, seed: int, runtime: RuntimeSettings, cpu_reason: str | None = None
) -> Model:
    """`cpu_reason` is why the code around the network may not run on an accelerator."""
    task, shape, name = preparation.make_task(), tuple(preparation.shape), plugin.code.name
    dtype = getattr(torch, runtime.precision)
    facts = {"inputs": math.prod(shape), "outputs": task.outputs, "shape": shape, "task": preparation.task}
    facts |= {"encoder": encoder_of(plugin), "preparation": preparation}
    accelerator = Accelerator(choose_device(runtime), getattr(torch, runtime.autocast) if runtime.autocast else None)
    # A pretrained network moves its own tensors, whatever calls it.
    if cpu_reason and runtime.device == "auto" and not accelerator.is_cpu and not pretrained_class(plugin):
        logger.warning("Using the CPU and not %s, because %s.", accelerator.device, cpu_reason)
        accelerator.device = CPU
    with keyed_globals(seed, "initial weights"):
        model = _as_model(plugin.build(**facts, placement=Placement(dtype, accelerator.device)), name, preparation)
        with blaming("model", f"starting {name}"):
            model.bind(preparation, accelerator, dtype)
        if model.pretrained:
            return model
        x = model.blank_rows()
        if list(model.module.parameters()):
            if preparation.task == "generation":
                raise SettingError("model", "generation needs a language model. Use `pretrained`, with a causal model.")
            _try_out(model.module, name, x, model.task)
        if not accelerator.is_cpu and (error := _error_on_device(model, x)):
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
        with blaming("model", f"fitting {name}"):
            built = Estimator(built, math.prod(preparation.shape), len(preparation.classes))
    if not isinstance(built, nn.Module):
        wanted = "a torch.nn.Module, a fedsim.Model, or an estimator with partial_fit"
        raise SettingError("model", f"{name} gave a {type(built).__name__}. Name {wanted}.")
    return Adapters(built) if isinstance(built, PretrainedModel) else Network(built)


def _error_on_device(model: Model, x: Tensor) -> str | None:
    if not model.parameters or isinstance(model.module, Estimator):
        return "it is no torch network"
    try:
        with torch.no_grad():
            model(model.visit(model.initial_weights()), model.visit(x)).cpu()
    except CODE_FAILURES as error:
        return describe(error).rstrip(".")
    return None


def _try_out(module: nn.Module, name: str, x: Tensor, task: Task) -> None:
    """Refuse a network that does not fit the data. This also gives lazy layers their sizes."""
    with blaming("model", f"running {name} on a batch of shape {tuple(x.shape)}"), torch.no_grad():
        outputs = module.eval()(x)
    if not isinstance(outputs, Tensor):
        raise SettingError("model", f"{name} returns a {type(outputs).__name__}. Return one tensor.")
    if wanted := task.misfit(outputs, x):
        raise SettingError("model", f"{name} returns shape {tuple(outputs.shape)} for 2 rows. Return {wanted}.")

"""Finding the torch optimisers that `train.optimizer` and `server` name."""

from fedsim.common.errors import SettingError, suggest
from fedsim.common.registry import KINDS, OPTIMIZER
from fedsim.scenario import options, plugins
from fedsim.scenario.document import Document
from fedsim.scenario.plugins import Plugin
from fedsim.scenario.schema import BATCHED_OPTIMIZERS, Choice, TrainSettings
from fedsim.scenario.server import USUAL, ServerSettings


def resolve_optimizer(train: TrainSettings, document: Document) -> dict[str, str]:
    """Fill in `train`, and give the digests of the user's code."""
    if isinstance(train.optimizer, str):
        return {}
    plugin = _find(OPTIMIZER, train.optimizer, document, KINDS[OPTIMIZER].provided)
    if plugin.code.name in BATCHED_OPTIMIZERS:  # it had options that were written for another
        train.optimizer = plugin.code.name
        return {}
    if train.weight_decay and "weight_decay" not in options.parameters_of(plugin.code.target):
        raise SettingError("train.weight_decay", f"{plugin.code.name} does not take it. Remove it.")
    _try_out(plugin)
    train.optimizer, train._plugin = plugin.resolved, plugin
    if "lr" not in train.model_fields_set:
        train.lr = _usual_lr(plugin, "train.lr")
    return plugin.digests()


def resolve_server(server: ServerSettings, document: Document) -> tuple[ServerSettings, Plugin | None]:
    """The block with its defaults, and the torch optimiser that it names if it is none of the server's own rules."""
    if isinstance(server.name, str) and server.name in USUAL:
        return server.resolved(document.inherited), None
    names = [*USUAL, *KINDS[OPTIMIZER].entries()]
    if isinstance(server.name, str) and server.name.isidentifier() and server.name not in names:
        raise SettingError(
            "server.name", f"there is no optimiser {server.name!r}. {suggest(server.name, dict.fromkeys(names))}"
        )
    choice = Choice.model_validate(server.model_dump(exclude_none=True, exclude={"lr"}) | {"name": server.name})
    plugin = _find("server", choice, document, ("params", "lr"))
    _try_out(plugin)
    lr = server.lr or _usual_lr(plugin, "server.lr")
    return ServerSettings.model_validate(plugin.resolved.model_dump() | {"lr": lr}), plugin


def _find(key: str, choice: Choice, document: Document, provided: tuple[str, ...]) -> Plugin:
    place, name = f"{key}.name", KINDS[OPTIMIZER].default if choice.name is None else choice.name
    code = plugins.find_code("optimizer", name, document.folder_of(place), place, KINDS[OPTIMIZER].entries())
    if not {"params", "lr"} <= options.parameters_of(code.target).keys():
        raise SettingError(key, f"{code.name} is no optimiser. Name one that takes `params` and `lr`, as torch's do.")
    return plugins.configure(key, code, choice, document, provided)


def _try_out(plugin: Plugin) -> None:
    """So that a value which only the constructor refuses is bad input, and not a failed round."""
    import torch

    provided = {"weight_decay": 0.0} if plugin.key == OPTIMIZER else {}
    built = plugin.build(params=[torch.zeros(2, 2, requires_grad=True)], lr=0.01, **provided)
    if not isinstance(built, torch.optim.Optimizer):
        raise SettingError(plugin.key, f"{plugin.code.name} gave a {type(built).__name__}. Name a torch optimiser.")


def _usual_lr(plugin: Plugin, key: str) -> float:
    lr = options.parameters_of(plugin.code.target)["lr"].default
    if not isinstance(lr, int | float):
        raise SettingError(key, f"{plugin.code.name} has no default for it. Set it.")
    return float(lr)

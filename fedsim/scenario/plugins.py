"""From a `{name: ..., option: ...}` block to the code that it names, with checked arguments."""

import copy
import inspect
import operator
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from hashlib import file_digest
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from fedsim.common.errors import SettingError, blaming, brief, suggest
from fedsim.common.files import absolute
from fedsim.common.registry import KINDS, OPTIMIZER, Entry
from fedsim.common.trust import require_trust
from fedsim.scenario import options, user_code
from fedsim.scenario.block import Choice
from fedsim.scenario.document import Document
from fedsim.scenario.server import USUAL, ServerSettings
from fedsim.scenario.train import BATCHED_OPTIMIZERS, TrainSettings

_MAY_BE_OBJECTS = "client", "data.transform", "data.collate"
"""The keys that also take a callable object, such as a ClientApp or a Compose."""


@dataclass(frozen=True)
class Code:
    """A class or function, and the name that finds it again from any folder."""

    name: str
    target: Callable[..., Any]
    file: Path | None = None

    def digests(self) -> dict[str, str]:
        return user_code.code_digests(self.target, self.file)


@dataclass(frozen=True)
class Plugin:
    """A class or function that a scenario names, with its checked options. A `Nested` option arrives as one.

    Attributes:
        key: The block's dotted key.
        code: The class or function, and its name.
        arguments: The options to call it with.
        resolved: The block with every option filled in.
        inner: The options that are blocks themselves. `build` passes each as a Plugin, unless it is provided built.
        functions: The functions that its options name.
        inputs: By key, what its `INPUT` options name. Only `digests` opens them, so a finished run predicts without
            them.
    """

    key: str
    code: Code
    arguments: dict[str, Any]
    resolved: Choice
    inner: dict[str, "Plugin"] = field(default_factory=dict)
    functions: tuple[Code, ...] = ()
    inputs: dict[str, str] = field(default_factory=dict)

    def build(self, **provided: Any) -> Any:
        """Call the code with its options, and with those of the `provided` values that it asks for."""
        wanted = options.parameters_of(self.code.target)
        asked = {name: value for name, value in (self.inner | provided).items() if name in wanted}
        with blaming(self.key, f"building {self.code.name}"):
            return self.code.target(**asked, **self.arguments)

    def function(self) -> Callable[..., Any]:
        """For a `Nested` option that `takes` arguments: a function with its options set, or an instance of a class."""
        if inspect.isclass(self.code.target):
            instance: Callable[..., Any] = self.build()
            return instance
        return partial(self.code.target, **self.arguments) if self.arguments else self.code.target

    def digests(self) -> dict[str, str]:
        """The SHA-256 of each file of its code and its inputs, by path."""
        inputs = [_input_digests(key, source) for plugin in self._all() for key, source in plugin.inputs.items()]
        return reduce(operator.or_, inputs, self.code_digests())

    def code_digests(self) -> dict[str, str]:
        """The SHA-256 of each file of its code, by path."""
        codes = [code for plugin in self._all() for code in (plugin.code, *plugin.functions)]
        return {path: digest for code in codes for path, digest in code.digests().items()}

    def _all(self) -> list["Plugin"]:
        return [self, *(each for plugin in self.inner.values() for each in plugin._all())]

    def pin(self, options: dict[str, Any]) -> "Plugin":
        """A copy with options that were resolved at run time, such as the version that a name stands for today."""
        resolved = Choice.model_validate(self.resolved.model_dump() | options)
        return replace(self, arguments=self.arguments | options, resolved=resolved)


def _input_digests(key: str, source: str) -> dict[str, str]:
    if options.FUNCTION_NAME.fullmatch(source):
        return find_code(key, source, Path.cwd(), key).digests()
    if not os.path.exists(source):
        raise SettingError(key, f"there is no file {source}. Name one file, or a folder.")
    root, digests = Path(source), {}
    for path in sorted(root.rglob("*")) if root.is_dir() else [root]:
        if path.is_file() and not any(part.startswith(".") for part in path.relative_to(root).parts):
            try:
                with path.open("rb") as file:
                    digests[str(path)] = file_digest(file, "sha256").hexdigest()
            except OSError as error:
                raise SettingError(key, f"{path} cannot be read: {error.strerror}. Check its permissions.") from None
    return digests


def find_code(key: str, name: Any, folder: Path, place: str = "", entries: Mapping[str, Entry] | None = None) -> Code:
    """Find the class or function that a name stands for.

    Args:
        key: The kind of code, such as "strategy".
        name: A registered name, `file.py:Name` or `package.module:Name`. A class or function stands for itself.
        folder: The folder that a file's path is relative to.
        place: The dotted key that an error names. By default `KEY.name`.
        entries: The registered names, for a kind that is the method's own.
    """
    if key == "model" and user_code.is_built_model(name):
        return Code(user_code.reference_to(name), lambda: user_code.copy_of(name))
    if key == "data.task" and not callable(name) and hasattr(name, "loss"):
        return Code(f"<{type(name).__name__}>", lambda: copy.deepcopy(name))
    if callable(name):
        is_object = key in _MAY_BE_OBJECTS and not _is_class_or_function(name)
        return Code(f"<{type(name).__name__}>" if is_object else user_code.reference_to(name), name)
    place = place or f"{key}.name"
    if not isinstance(name, str):
        hint = "; `fedsim list` shows them" if entries is None else f", such as {next(iter(entries), './file.py:Name')}"
        raise SettingError(place, f"it is {brief(name)}. Make it a name{hint}.")
    if name.startswith("<"):
        raise SettingError(place, f"the run was given {name} from Python. Pass it again, or load the run's .weights.")
    home, colon, attribute = name.rpartition(":")
    if name.endswith(".py"):
        raise SettingError(place, f"{name} names a file but nothing in it. Write {name}:Name.")
    if not colon:
        if entries is None:
            entries = KINDS[key].built_in() if name in KINDS[key].built_in() else KINDS[key].entries()
        if (entry := entries.get(name)) is None:
            hint = f" {suggest(name, entries)}" if entries else ""
            raise SettingError(place, f"there is no {key} {brief(name)}.{hint} Your own is ./file.py:Name.")
        if not entry.target.startswith("fedsim."):
            require_trust(f"names the installed code {entry.target}")
        with blaming(place, f"importing {entry.target}"):
            return Code(name, resolve_name(entry.target))
    require_trust(f"names the code {name}", name)
    if home.endswith(".py"):
        path = absolute(home, folder)
        if not os.path.isfile(path):
            raise SettingError(place, f"there is no file {path}. Correct the path, which is relative to {folder}.")
        with blaming(place, f"loading {path}"):
            module = user_code.load_file(path)
        return Code(f"{path}:{attribute}", _attribute(key, place, module, attribute, home), path)
    user_code.make_importable(Path.cwd())
    with blaming(place, f"importing {home}"):
        module = resolve_name(f"{home}:")
    target, file = _attribute(key, place, module, attribute, home), getattr(module, "__file__", None)
    is_object = not _is_class_or_function(target)  # and so does not know where it was made
    return Code(name, target, Path(file) if file and is_object else None)


def _is_class_or_function(target: object) -> bool:
    return inspect.isclass(target) or inspect.isroutine(target)


def _attribute(key: str, place: str, module: object, attribute: str, home: str) -> Any:
    target = reduce(lambda owner, word: getattr(owner, word, None), attribute.split("."), module)
    if _is_class_or_function(target) or (key in _MAY_BE_OBJECTS and callable(target)):
        return target
    if target is not None:
        kind = type(target).__name__
        fix = "The scenario replaces it, so name its strategy's class." if kind == "ServerApp" else "Name one of those."
        raise SettingError(place, f"{attribute} in {home} is a {kind}, not a class or function. {fix}")
    names = [name for name, value in vars(module).items() if callable(value) and not name.startswith("_")]
    hint = suggest(attribute, names) if names else "Define it there."
    raise SettingError(place, f"{home} has no class or function {brief(attribute)}. {hint}")


def configure(
    key: str, code: Code, choice: Choice, document: Document, provided: tuple[str, ...] = (), takes: int = 0
) -> Plugin:
    """Check a block's options against the arguments of its code.

    Args:
        key: The block's dotted key.
        code: What `find_code` gave.
        choice: The block.
        document: The scenario, against whose folder paths are resolved.
        provided: The arguments that the caller supplies, which are not options.
        takes: How many leading arguments of a function are not options.
    """
    provided = KINDS[key].provided if key in KINDS else provided
    with blaming(key, f"reading the arguments of {code.name}"):
        parameters = options.parameters_of(code.target)
    named = list(parameters.items())[0 if inspect.isclass(code.target) else takes :]
    parameters = {name: parameter for name, parameter in named if name not in provided}
    given = choice.model_extra or {}
    for name in given:
        if name not in parameters and f"{key}.{name}" not in document.inherited:
            raise SettingError(f"{key}.{name}", f"{code.name} has no such option. {suggest(name, parameters)}")
    stored: dict[str, Any] = {}
    arguments, inner, functions = {}, {}, []
    for name, parameter in parameters.items():
        place = f"{key}.{name}"
        if nested := options.nesting_of(parameter):
            inner[name] = _resolve_nested(place, nested, given.get(name), document)
            stored[name] = inner[name].resolved.model_dump()
        elif options.names_function(parameter) and (given.get(name) is not None or parameter.default is not None):
            functions.append(_find_function(place, given.get(name, parameter.default), document))
            arguments[name], stored[name] = functions[-1].target, functions[-1].name
        elif name in given:
            arguments[name], stored[name] = options.check_option(
                place, parameter, given[name], document.folder_of(place)
            )
        elif parameter.default is parameter.empty:
            raise SettingError(place, f"{code.name} needs this option. Add it to the {key} block.")
        else:
            stored |= options.stored_default(parameter)
    inputs = {
        f"{key}.{name}": str(argument)
        for name, argument in arguments.items()
        if options.names_input(parameters[name]) and isinstance(argument, str | Path)
    }
    resolved = Choice.model_validate(stored | {"name": code.name})
    return Plugin(key, code, arguments, resolved, inner, tuple(functions), inputs)


def _find_function(place: str, name: Any, document: Document) -> Code:
    name = None if name is inspect.Parameter.empty else name
    if not callable(name) and not (isinstance(name, str) and (":" in name or name.startswith("<"))):
        raise SettingError(place, f"it is {brief(name)}. Name a function, as ./file.py:name or package.module:name.")
    return find_code(place, name, document.folder_of(place), place)


def _resolve_nested(place: str, nested: options.Nested, block: Any, document: Document) -> Plugin:
    choice = Choice.model_validate(block if isinstance(block, dict) else {"name": block})
    name, folder = nested.default if choice.name is None else choice.name, document.folder_of(f"{place}.name")
    return configure(
        place, find_code(nested.kind, name, folder, place, nested.entries), choice, document, takes=nested.takes
    )


def resolve(key: str, choice: Choice, default: str, document: Document) -> Plugin:
    name = default if choice.name is None else choice.name
    return configure(key, find_code(key, name, document.folder_of(f"{key}.name")), choice, document)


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
    code = find_code("optimizer", name, document.folder_of(place), place, KINDS[OPTIMIZER].entries())
    if not {"params", "lr"} <= options.parameters_of(code.target).keys():
        raise SettingError(key, f"{code.name} is no optimiser. Name one that takes `params` and `lr`, as torch's do.")
    return configure(key, code, choice, document, provided)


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

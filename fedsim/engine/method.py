"""Finding and building a scenario's strategy and client, and putting the strategy inside `server` and `selection`."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from hashlib import sha256
from typing import Any, NamedTuple, cast

from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import Strategy as FlowerStrategy

from fedsim.common.errors import SettingError, blaming
from fedsim.common.files import absolute
from fedsim.common.randomness import keyed_globals
from fedsim.common.registry import KINDS
from fedsim.core.client import Client
from fedsim.core.flower.stock import StockStrategy
from fedsim.core.introspection import (
    check_client_overrides,
    check_options,
    check_strategy_overrides,
    check_task_overrides,
)
from fedsim.core.spec import MethodSpec
from fedsim.core.strategy import Strategy
from fedsim.core.wrapper import Wrapper
from fedsim.data.federated import Roster
from fedsim.data.readers.content import read_bytes
from fedsim.runtimes.devices.fleet import Fleet
from fedsim.scenario import plugins
from fedsim.scenario.devices import DeviceSettings
from fedsim.scenario.document import Document
from fedsim.scenario.options import FLOWERS_FEDAVG
from fedsim.scenario.plugins import Code, Plugin, resolve_optimizer, resolve_server
from fedsim.scenario.schema import Settings
from fedsim.tasks import Task
from fedsim.training.client_app import FlowerClient, full_run_config
from fedsim.training.own_loop import OpaqueClient
from fedsim.training.server_optimizer import WithServerOptimizer


class Method(NamedTuple):
    strategy: Strategy
    client: Client
    strategy_plugin: Plugin
    client_plugin: Plugin
    spec: MethodSpec
    """As the constructors left it."""

    def defaults(self) -> dict[str, Any]:
        with blaming("client", "reading its defaults"):
            defaults = self.client.defaults()
        with blaming("strategy", "reading its defaults"):
            return defaults | self.strategy.defaults()


def build_method(settings: Settings, document: Document) -> Method:
    strategy_plugin, client_plugin = resolve_method(settings, document)
    with keyed_globals(settings.seed, "build method"):
        client = build_client(client_plugin)
        strategy = build_strategy(strategy_plugin, client)
    return Method(
        strategy, client, strategy_plugin, client_plugin, MethodSpec.read(strategy, client, strategy_plugin.code.name)
    )


def resolve_method(settings: Settings, document: Document) -> tuple[Plugin, Plugin]:
    """The strategy and the client. A client that is only a base of the strategy's own gives way to it."""
    name = KINDS["strategy"].default if settings.strategy.name is None else settings.strategy.name
    plugin = plugins.configure(
        "strategy", _find("strategy", name, FlowerStrategy, document), settings.strategy, document
    )
    strategy = _innermost(plugin).code
    needed = _find("client", getattr(strategy.target, "client", Strategy.client), Client, document)
    client = needed if settings.client.name is None else _find("client", settings.client.name, Client, document)
    if client.target is not needed.target and issubclass(cast(type, client.target), OpaqueClient):
        client = _joined(client, needed, strategy.name)
    if client.target is not needed.target and (
        _extends(needed.target, client.target) or _is_left_over(client, document)
    ):
        client = needed
    elif not _extends(client.target, needed.target):
        raise SettingError(
            "client",
            f"{strategy.name} needs the client {needed.name}, and {client.name} does not extend it. "
            f"Subclass {needed.target.__name__}, or remove the client key.",
        )
    configured = plugins.configure("client", client, settings.client, document)
    if _extends(client.target, FlowerClient):
        configured = configured.pin(
            {"run_config": full_run_config(client.file, configured.arguments.get("run_config", {}))}
        )
    return plugin, configured


def _joined(client: Code, needed: Code, strategy: str) -> Code:
    """A loop of the user's own, between the `begin` and the `reply` of the client that the strategy needs."""
    own = cast(type[OpaqueClient], client.target)
    if _extends(own, needed.target):
        return client
    try:
        return replace(client, target=own.joined_with(cast(type[Client], needed.target)))
    except TypeError as error:
        raise SettingError(
            "client",
            f"{strategy} {error}, and fedsim cannot reach inside the loop of {client.name}. Choose another strategy, "
            "or remove the client key and give your loss as a fedsim.Task.",
        ) from None


def build_client(plugin: Plugin) -> Client:
    client: Client = plugin.build()
    with _refusing(plugin):
        check_options(client, plugin.resolved.model_extra or {})
        check_client_overrides(client)
    return client


def build_strategy(plugin: Plugin, client: Client) -> Strategy:
    strategy = _build_layers(plugin, client)
    return strategy if isinstance(strategy, Strategy) else StockStrategy(strategy, type(client) is Client)


def _build_layers(plugin: Plugin, client: Client) -> FlowerStrategy:
    """One of fedsim's strategies or of Flower's, with those that it wraps."""
    inner: dict[str, FlowerStrategy] = {}
    for name, wrapped in plugin.inner.items():
        if not _extends(plugin.code.target, Strategy):
            _check_stock(wrapped, plugin)
            inner[name] = _build_layers(wrapped, client)
        elif name == "base":
            inner[name] = build_strategy(wrapped, client)
    strategy: FlowerStrategy = plugin.build(**inner)
    with _refusing(plugin):
        if isinstance(strategy, Strategy):
            base = strategy.base if isinstance(strategy, Wrapper) else None
            check_options(strategy, plugin.resolved.model_extra or {}, base)
        check_strategy_overrides(strategy)
    return strategy


@contextmanager
def _refusing(plugin: Plugin) -> Iterator[None]:
    try:
        yield
    except TypeError as error:
        raise SettingError(plugin.key, f"{plugin.code.name}: {error}.") from None


def _check_stock(wrapped: Plugin, wrapper: Plugin) -> None:
    if not _extends(wrapped.code.target, FlowerStrategy) or _extends(wrapped.code.target, Strategy):
        raise SettingError(
            wrapped.key,
            f"{wrapper.code.name} wraps only Flower's own strategies, and {wrapped.code.name} is none. "
            f"Name one such as {FLOWERS_FEDAVG}, or use privacy.level.",
        )


def _innermost(plugin: Plugin) -> Plugin:
    """The strategy that trains, inside any wrappers."""
    _check_kind(plugin.key, plugin.code, FlowerStrategy)
    return _innermost(plugin.inner["base"]) if "base" in plugin.inner else plugin


def _is_left_over(client: Code, document: Document) -> bool:
    """A resolved scenario names its strategy's built-in client, which must not outlive an override of the strategy."""
    is_built_in = client.name in KINDS["client"].built_in() and not getattr(client.target, "stands_alone", False)
    keys = document.replaced | {f"{key}.name" for key in document.overridden if key.endswith(".base")}
    is_replaced = any(re.fullmatch(r"strategy(\.base)*\.name", key) for key in keys)
    return is_built_in and is_replaced and "client.name" not in document.replaced


def _find(key: str, name: Any, base: type, document: Document) -> Code:
    code = plugins.find_code(key, name, document.folder_of(f"{key}.name"))
    if isinstance(code.target, ClientApp):
        code = replace(code, target=FlowerClient.running(code.target))
    _check_kind(key, code, base)
    return code


def _check_kind(key: str, code: Code, base: type) -> None:
    if not _extends(code.target, base):
        wanted = (
            "fedsim.Client, or a Flower ClientApp"
            if base is Client
            else "fedsim.Strategy or of flwr.serverapp.strategy.Strategy"
        )
        raise SettingError(key, f"{code.name} is not a {key.partition('.')[0]}. Name a subclass of {wanted}.")


def _extends(target: Callable[..., Any], base: Any) -> bool:
    return inspect.isclass(target) and issubclass(target, base)


def with_options(
    strategy: Strategy, spec: MethodSpec, settings: Settings, document: Document
) -> tuple[Strategy, dict[str, str]]:
    """The strategy inside its options, and the digests of the files that they name. It resolves them in `settings`."""
    name = spec.strategy_class
    digests = resolve_optimizer(settings.train, document)
    if settings.server:
        if spec.has_server_step or spec.uses_topology or not spec.has_global_model:
            cause = "has a server step of its own" if spec.has_server_step else "has no server model to step"
            raise SettingError("server", f"{name} {cause}. Remove it, or choose another strategy.")
        settings.server, optimizer = resolve_server(settings.server, document)
        strategy = WithServerOptimizer(strategy, settings.server, optimizer)
        digests |= optimizer.digests() if optimizer else {}
    if settings.selection:
        plugin = plugins.resolve("selection", settings.selection, KINDS["selection"].default, document)
        if plugin.code.name != KINDS["selection"].default and spec.chooses_clients:
            raise SettingError("selection", f"{name} chooses its own clients. Remove it, or choose another strategy.")
        strategy, settings.selection = plugin.build(base=strategy), plugin.resolved
        digests |= plugin.digests()
        if not isinstance(strategy, Wrapper):
            raise SettingError("selection", f"{plugin.code.name} is no selection. Name a subclass of fedsim.Wrapper.")
    if settings.devices and settings.devices.trace:
        path = absolute(settings.devices.trace, document.folder_of("devices.trace"))
        settings.devices.trace = str(path)
        if path.is_file():  # so that a run does not resume on other devices
            digests[str(path)] = sha256(read_bytes(path)).hexdigest()
    return strategy, digests


def build_fleet(spec: MethodSpec, settings: Settings, clients: Roster) -> Fleet | None:
    """None where the rounds need no clock. Pooled rows are at the server, which has no device."""
    if settings.devices and spec.pools_rows:
        raise SettingError(
            "devices", f"{spec.strategy_class} trains on pooled rows, and so on no client's device. Remove it."
        )
    is_wanted = settings.devices or spec.buffer or settings.selection
    if not is_wanted or spec.pools_rows:
        return None
    devices = settings.devices or DeviceSettings()
    if devices.partial_work and not spec.takes_step_limit:
        raise SettingError("devices.partial_work", f"{spec.client_class} sets its own number of steps. Remove it.")
    if spec.buffer and devices.over_select:
        raise SettingError(
            "devices.over_select",
            "an asynchronous strategy waits for no cohort. Remove it, and raise clients_per_round.",
        )
    may_relay = "relay_order" in spec.strategy_traits
    if may_relay and devices.over_select:
        raise SettingError("devices.over_select", f"the clients of {spec.name} train one after another. Remove it.")
    if may_relay and spec.buffer:
        raise SettingError("strategy", f"{spec.name} has a `buffer` and a `relay_order`. Remove one of them.")
    if spec.buffer and settings.quorum > spec.buffer:
        raise SettingError("quorum", f"it is {settings.quorum}, but the server updates at {spec.buffer}. Lower it.")
    return Fleet(devices, clients, settings.seed)


def build_task(plugin: Plugin | None) -> Task | None:
    if plugin is None:
        return None
    if not isinstance(task := plugin.build(), Task):
        fix = "Name a subclass of fedsim.Task, whose `loss(self, model, batch)` may call your own loss."
        raise SettingError(plugin.key, f"{plugin.code.name} is not a task. {fix}")
    with _refusing(plugin):
        check_task_overrides(task, ("loss", "metrics", "predict", "main_metric"))
    return task

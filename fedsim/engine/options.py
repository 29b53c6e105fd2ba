"""The keys that apply to any strategy for which they are sound: `server`, `selection`, `devices` and the optimiser."""

from hashlib import sha256

from fedsim.base.client import Client
from fedsim.base.server_optimizer import WithServerOptimizer
from fedsim.base.strategy import Strategy
from fedsim.base.wrapper import Wrapper
from fedsim.data.readers.content import read_bytes
from fedsim.devices.fleet import Fleet
from fedsim.errors import SettingError
from fedsim.files import absolute
from fedsim.registry import KINDS
from fedsim.roster import Roster
from fedsim.scenario import plugins
from fedsim.scenario.devices import DeviceSettings
from fedsim.scenario.document import Document
from fedsim.scenario.optimizers import resolve_optimizer, resolve_server
from fedsim.scenario.schema import Settings


def with_options(
    strategy: Strategy, client: Client, settings: Settings, document: Document
) -> tuple[Strategy, dict[str, str]]:
    """The strategy inside its options, and the digests of the files that they name. It resolves them in `settings`."""
    name = type(inner := _innermost(strategy)).__name__
    digests = resolve_optimizer(settings.train, document)
    if settings.server:
        if strategy.has_server_step or strategy.uses_topology or not strategy.has_global_model:
            cause = "has a server step of its own" if strategy.has_server_step else "has no server model to step"
            raise SettingError("server", f"{name} {cause}. Remove it, or choose another strategy.")
        settings.server, optimizer = resolve_server(settings.server, document)
        strategy = WithServerOptimizer(strategy, settings.server, optimizer)
        digests |= optimizer.digests() if optimizer else {}
    if settings.selection:
        plugin = plugins.resolve("selection", settings.selection, KINDS["selection"].default, document)
        if plugin.code.name != KINDS["selection"].default and type(inner).select is not Strategy.select:
            raise SettingError("selection", f"{name} chooses its own clients. Remove it, or choose another strategy.")
        strategy, settings.selection = plugin.build(base=strategy), plugin.resolved
        digests |= plugin.digests()
        if not isinstance(strategy, Wrapper):
            raise SettingError("selection", f"{plugin.code.name} is no selection. Name a subclass of fedsim.Wrapper.")
    if strategy.queries:
        vars(client)["queries"] = strategy.queries  # not setattr: a client may be a frozen dataclass
    if settings.devices and settings.devices.trace:
        path = absolute(settings.devices.trace, document.folder_of("devices.trace"))
        settings.devices.trace = str(path)
        if path.is_file():  # so that a run does not resume on other devices
            digests[str(path)] = sha256(read_bytes(path)).hexdigest()
    return strategy, digests


def build_fleet(strategy: Strategy, client: Client, settings: Settings, clients: Roster) -> Fleet | None:
    """None where the rounds need no clock. Pooled rows are at the server, which has no device."""
    if settings.devices and strategy.pools_rows:
        name = type(_innermost(strategy)).__name__
        raise SettingError("devices", f"{name} trains on pooled rows, and so on no client's device. Remove it.")
    is_wanted = settings.devices or strategy.buffer or settings.selection
    if not is_wanted or strategy.pools_rows:
        return None
    devices = settings.devices or DeviceSettings()
    if devices.partial_work and not client.follows_steps:
        raise SettingError("devices.partial_work", f"{type(client).__name__} sets its own number of steps. Remove it.")
    if strategy.buffer and devices.over_select:
        raise SettingError(
            "devices.over_select",
            "an asynchronous strategy waits for no cohort. Remove it, and raise clients_per_round.",
        )
    if strategy.buffer and settings.quorum > strategy.buffer:
        raise SettingError("quorum", f"it is {settings.quorum}, but the server updates at {strategy.buffer}. Lower it.")
    return Fleet(devices, clients, settings.seed)


def refuse_simulated(strategy: Strategy, client: Client, name: str, settings: Settings) -> None:
    """For a deployment."""
    for key, is_used, cause in (
        ("strategy", strategy.pools_rows, f"{name} pools the sites' rows"),
        ("strategy", strategy.buffer, f"{name} is asynchronous on a virtual clock"),
        ("client", client.shares_rows, "it gives every site the same rows in one order"),
        ("devices", settings.devices, "it makes up the sites' speeds and absences"),
        ("attack", settings.attack, "it makes up bad clients"),
        ("privacy.audit", settings.privacy and settings.privacy.audit, "it reads training rows at the server"),
    ):
        if is_used:
            raise SettingError(key, f"{cause}, which only a simulation does. Remove it for a deployment.")


def _innermost(strategy: Strategy) -> Strategy:
    return _innermost(strategy.base) if isinstance(strategy, Wrapper) else strategy

"""Refusing what an option cannot vouch for. It goes by what a method declares, and what it does not know it refuses."""

from collections.abc import Iterator
from typing import NoReturn

from torch import nn

from fedsim.addons.attacks import alters_updates
from fedsim.base.client import Client
from fedsim.base.stock import StockStrategy
from fedsim.base.strategy import Strategy
from fedsim.base.wrapper import Wrapper
from fedsim.errors import SettingError
from fedsim.exchange.messages import Part
from fedsim.models.estimator import Estimator
from fedsim.parts import WEIGHTS
from fedsim.privacy.masking import MOST_SITES
from fedsim.scenario.document import dotted
from fedsim.scenario.schema import Settings

# What has been thought through, as beginnings of dotted keys and as names on `Strategy`.
_KEYS = (
    *("seed", "rounds", "clients_per_round", "quorum", "data", "partition", "model", "train", "strategy", "client"),
    *("topology", "evaluate", "runtime", "compare", "privacy", "attack", "compression", "server", "selection"),
)
# Under these, whether one client's reply counts depends on no other client.
_OWN_FATE = tuple(
    f"devices.{key}" for key in ("speed", "upload", "download", "dropout", "deadline", "partial_work", "period")
)
_MORE_KEYS = {"client": _OWN_FATE, "example": ("devices",), "sum": ("devices",)}
_TRAITS = {
    *("client", "personalised", "has_global_model", "reads", "outputs", "defaults", "setup", "equip", "instruct"),
    *("instruct_evaluation", "expects", "aggregate", "follow_up", "conclude", "report", "report_pooled", "describe"),
    *("export", "explain", "state_dict", "load_state_dict", "has_server_step", "workload", "reply_bytes"),
}
_MORE_TRAITS = {
    "client": {"instruct_personalising"},
    "example": {"uses_topology", "buffer", "sends_slices", "reads_each_later"},
    "sum": {"select", "instruct_personalising"},
}
_REASONS = {
    "select": "chooses its own clients, and epsilon holds only if chance alone decides who takes part",
    "queries": "asks the clients for more than their updates, which would go unprotected",
    "reads_each_later": "reads each client's own reply in a later round",
    "needs_losses": "reads each client's training loss, which would go unprotected",
    "pools_rows": "gathers every client's rows at the server",
    "uses_topology": "passes each client's own reply on to its neighbours",
}


def check_settings(settings: Settings, client: Client, cohort: int, clients: int) -> None:
    """What can be told before the strategy is set up."""
    if (privacy := settings.privacy) is None:
        return
    for key, option in _options(settings):
        unknown = Settings.model_fields.keys() - set(_KEYS)
        for used, value in dotted(settings.model_dump(include=unknown, exclude_defaults=True)).items():
            if value is not None and not used.startswith(_MORE_KEYS[option]):
                _refuse(key, f"it is not known to hold under {used}, which may change who counts. Remove one of them.")
    if privacy.level and settings.evaluate.watches_validation:
        _refuse(
            settings.evaluate.watching_key,
            "exact validation losses would choose the model, outside epsilon. Remove it.",
        )
    if privacy.level == "client":
        _check_client_level(settings, client)
    if privacy.level == "example":
        _check_example_level(client)
    if privacy.secure_sum:
        _check_secure_sum(settings, cohort, clients)


def check_strategy(settings: Settings, strategy: Strategy, client: Client, expected: dict[str, Part]) -> None:
    """`expected` is what it declares for round 1."""
    name, privacy, attack = settings.strategy.name, settings.privacy, settings.attack
    for key, option in _options(settings):
        fix = f"Choose another strategy, or remove {key}."
        single = [part for part, declared in expected.items() if declared.read != "sum"]
        if option != "example" and single:
            cause = "which a secure sum hides" if option == "sum" else "and noise on their sum does not hide them"
            _refuse(key, f"{name} reads each client's own {single[0]!r}, {cause}. {fix}")
        for trait in sorted(set(_traits(strategy)) - _TRAITS - _MORE_TRAITS[option]):
            reason = _REASONS.get(trait, f"has its own `{trait}`, under which this is not known to hold")
            _refuse(key, f"{name} {reason}. {fix}")
        if not expected:
            _refuse(key, f"the clients of {name} send nothing to protect. {fix}")
        if option == "client" and (others := sorted(expected.keys() - {WEIGHTS})):
            _refuse(key, f"{name} also reads {others[0]!r}, which clipping and noise on the update do not cover. {fix}")
        if option == "client" and not strategy.has_global_model:
            _refuse(key, f"{name} has no global model to add the noise to. {fix}")
    has_updates = WEIGHTS in expected and not strategy.pools_rows
    if not has_updates and (settings.compression or (attack and alters_updates(attack))):
        key = "compression" if settings.compression else "attack"
        _refuse(key, f"it acts on updates, and the clients of {name} send none. Remove it.")
    is_trained = strategy.has_global_model and client.model.parameters and client.model.preparation.task != "none"
    is_audited, is_for_all = privacy and privacy.audit, not (strategy.personalised or client.personalised)
    if not (is_trained and is_for_all) and (is_audited or (attack and attack.name == "backdoor")):
        key = "privacy.audit" if is_audited else "attack"
        _refuse(key, f"it measures one global model, and {name} ends with none for all. Remove it.")


def _options(settings: Settings) -> Iterator[tuple[str, str]]:
    if settings.privacy_level:
        yield "privacy.level", settings.privacy_level
    if settings.privacy and settings.privacy.secure_sum:
        yield "privacy.secure_sum", "sum"


def _traits(strategy: Strategy) -> Iterator[str]:
    """The hooks and flags in which it, or a strategy inside it, departs from the base class."""
    # The adapter's `select` offers Flower's strategy only the cohort that chance has drawn.
    plain = next(kind for kind in (Wrapper, StockStrategy, Strategy) if isinstance(strategy, kind))
    for name, usual in vars(Strategy).items():
        if name.startswith("_"):
            continue
        if callable(usual):
            if name in vars(strategy) or getattr(type(strategy), name) is not getattr(plain, name):
                yield name
        elif getattr(strategy, name) != usual:
            yield name
    if isinstance(strategy, StockStrategy) and strategy.needs_losses:
        yield "needs_losses"
    if isinstance(strategy, Wrapper):
        yield from _traits(strategy.base)


def _check_client_level(settings: Settings, client: Client) -> None:
    if settings.quorum > 1:
        _refuse("quorum", "client-level privacy adds noise to a cohort of any size, even none. Remove it.")
    _refuse_statistics(client, "noise could make its running variance negative")


def _check_example_level(client: Client) -> None:
    name = type(client).__name__
    owner = next(base for base in type(client).__mro__ if "work" in vars(base))
    if owner is not Client and not vars(owner).get("allows_dp_sgd"):
        _refuse(
            "privacy.level",
            f"{name} has its own `work`, and DP-SGD covers only the usual training. "
            "Choose another method, or use privacy.level: client.",
        )
    if not client.allows_dp_sgd:
        _refuse("privacy.level", f"{name} reads its rows outside training, which DP-SGD does not cover. Remove it.")
    if client.as_written and client.overrides("loss"):
        _refuse(
            "privacy.level",
            f"{name} learns from its rows as written, and DP-SGD gives a loss only prepared ones. "
            "Choose another method, or use privacy.level: client.",
        )
    if isinstance(client.model.module, Estimator):
        _refuse("model", "an estimator fits itself, so its gradients cannot be clipped. Use linear or mlp.")
    if any(tensor.requires_grad and tensor.element_size() < 4 for tensor in client.model.module.parameters()):
        _refuse("model", "in half precision, rounding could let one row move a step past the clip. Train in float32.")
    _refuse_statistics(client, "it mixes the rows of a batch, so no row has a gradient of its own")


def _refuse_statistics(client: Client, reason: str) -> None:
    for name, layer in client.model.module.named_modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) or getattr(layer, "track_running_stats", False):
            _refuse(
                "model",
                f"privacy.level cannot take the {type(layer).__name__} in {name!r}: {reason}. Use GroupNorm in its "
                "place: set model.norm: group for resnet18, or pass your own network through "
                "opacus.validators.ModuleValidator.fix.",
            )


def _check_secure_sum(settings: Settings, cohort: int, clients: int) -> None:
    if not 2 <= cohort <= MOST_SITES:
        _refuse(
            "privacy.secure_sum", f"it takes 2 to {MOST_SITES:,} clients, not {cohort:,}. Change clients_per_round."
        )
    if settings.compression:
        _refuse("compression", "a secure sum masks every value in full, so nothing would be saved. Remove one of them.")
    if settings.attack and alters_updates(settings.attack):
        _refuse("attack", "it alters single updates, which a secure sum hides. Simulate it without privacy.secure_sum.")
    if settings.privacy_level == "client" and cohort < clients:
        _refuse(
            "privacy.secure_sum",
            "whether a sampled cohort reaches the threshold depends on who was drawn, which client-level epsilon "
            "does not allow for. Set clients_per_round: all, or remove it.",
        )


def _refuse(key: str, problem: str) -> NoReturn:
    raise SettingError(key, problem)

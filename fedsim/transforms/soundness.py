"""Refusing combinations for which a privacy option is not known to hold.

The decision rests on what a method declares. Any hook, flag or key that is not listed here is refused.
"""

from collections.abc import Iterator
from typing import NoReturn

from torch import nn

from fedsim.common.errors import RunError, SettingError
from fedsim.common.parts import WEIGHTS, Weights, tensors_of
from fedsim.core.round import Request
from fedsim.core.spec import MethodSpec
from fedsim.models.model import Model
from fedsim.scenario.document import dotted
from fedsim.scenario.schema import Settings
from fedsim.transforms.privacy.masking import MOST_SITES

# What is known to be safe, as prefixes of dotted keys and as names on `Strategy`.
_KEYS = (
    *("seed", "rounds", "clients_per_round", "quorum", "data", "partition", "model", "train", "strategy", "client"),
    *("topology", "evaluate", "runtime", "compare", "privacy", "attack", "compression", "server", "selection"),
    "transforms",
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
    *("not_checkpointed", "earlier_defaults", "most_rounds", "takes_newcomers"),
}
_MORE_TRAITS = {
    "client": {"instruct_personalising"},
    "example": {"uses_topology", "buffer", "sends_slices", "reads_each_later"},
    "sum": {"select", "instruct_personalising", "queries", "steps", "pools_sums"},
}
_UNSOUND_IN_A_TRANSFORM = {"select", "around", "before_client", "answer"}
OWN = "own "
"""What the names of a user's transforms begin with."""
_REASONS = {
    "select": "chooses its own clients, and epsilon holds only if the cohort is sampled at random",
    "queries": "asks the clients for more than their updates, which would go unprotected",
    "reads_each_later": "reads each client's own reply in a later step",
    "needs_losses": "reads each client's training loss, which would go unprotected",
    "steps": "may train the clients several times in a round, which epsilon does not count",
    "pools_rows": "gathers every client's rows at the server",
    "pools_sums": "needs exact sums, which noise would corrupt",
    "uses_topology": "passes each client's own reply on to its neighbours",
}


def check_settings(settings: Settings, spec: MethodSpec, model: Model, cohort: int, clients: int) -> None:
    """Make the checks that are possible before the strategy is set up."""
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
        _check_client_level(settings, model)
    if privacy.level == "example":
        _check_example_level(spec, model)
    if privacy.secure_sum:
        _check_secure_sum(settings, cohort, clients)


def require_known(spec: MethodSpec, option: str) -> None:
    """`option` is a level of differential privacy, or `sum` for secure aggregation."""
    key, name = "privacy.secure_sum" if option == "sum" else "privacy.level", spec.name
    fix = f"Choose another strategy, or remove {key}."
    single = [part for part, declared in spec.expected.items() if declared.read != "sum"]
    if option != "example" and single:
        cause = "which secure aggregation hides" if option == "sum" else "and noise on their sum does not hide them"
        _refuse(key, f"{name} reads each client's own {single[0]!r}, {cause}. {fix}")
    for trait in sorted(spec.strategy_traits - _TRAITS - _MORE_TRAITS[option]):
        reason = _REASONS.get(trait, f"has its own `{trait}`, under which the protection is not known to hold")
        _refuse(key, f"{name} {reason}. {fix}")
    if not spec.expected:
        _refuse(key, f"the clients of {name} send nothing to protect. {fix}")
    if option == "client" and (others := sorted(spec.expected.keys() - {WEIGHTS})):
        _refuse(key, f"{name} also reads {others[0]!r}, which clipping and noise on the update do not cover. {fix}")
    if option == "client" and not spec.has_global_model:
        _refuse(key, f"{name} has no global model to add the noise to. {fix}")
    for transform, hooks in spec.transform_hooks.items():
        if option != "sum" and transform.startswith(OWN) and (unknown := hooks & _UNSOUND_IN_A_TRANSFORM):
            problem = (
                f"{transform.removeprefix(OWN)} has its own `{min(unknown)}`, under which epsilon is not known to hold"
            )
            _refuse(key, f"{problem}. Remove it from `transforms`, or remove {key}.")


def require_updates(spec: MethodSpec, key: str) -> None:
    if WEIGHTS not in spec.expected or spec.pools_rows:
        _refuse(key, f"it acts on updates, and the clients of {spec.name} send none. Remove it.")


def require_one_model(spec: MethodSpec, model: Model, key: str) -> None:
    if not (spec.is_one_model and model.parameters and model.preparation.task != "none"):
        _refuse(
            key,
            f"it measures one global model, and {spec.name} does not end with one model for all clients. Remove it.",
        )


def _options(settings: Settings) -> Iterator[tuple[str, str]]:
    if settings.privacy_level:
        yield "privacy.level", settings.privacy_level
    if settings.privacy and settings.privacy.secure_sum:
        yield "privacy.secure_sum", "sum"


def _check_client_level(settings: Settings, model: Model) -> None:
    if settings.quorum > 1:
        _refuse("quorum", "client-level privacy adds noise to a cohort of any size, even none. Remove it.")
    _refuse_statistics(model, "noise could make its running variance negative")


def _check_example_level(spec: MethodSpec, model: Model) -> None:
    name, fix = spec.client_class, "Choose another method, or use privacy.level: client."
    if spec.has_opaque_loop:
        _refuse(
            "privacy.level",
            f"DP-SGD must clip each example's gradient, and fedsim cannot reach inside the loop of {name}. Remove the "
            "client key and give your loss as a fedsim.Task, or use privacy.level: client.",
        )
    own_trainer = spec.local_trainer and f"{name} has its own `local_trainer`"
    if (
        own := (not spec.dp_sgd_covers_work and spec.own_hook("work"))
        or spec.own_hook("adjust_gradients")
        or own_trainer
    ):
        _refuse("privacy.level", f"{own}, and DP-SGD covers only the usual training. {fix}")
    if not spec.allows_dp_sgd:
        _refuse("privacy.level", f"{name} reads its rows outside training, which DP-SGD does not cover. Remove it.")
    if spec.as_written and "loss" in spec.client_hooks:
        _refuse(
            "privacy.level",
            f"{name} learns from its rows as written, and DP-SGD passes only preprocessed rows to a loss. {fix}",
        )
    _refuse_statistics(model, "it mixes the rows of a batch, so no row has a gradient of its own")


def _refuse_statistics(model: Model, reason: str) -> None:
    for name, layer in model.module.named_modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) or getattr(layer, "track_running_stats", False):
            _refuse(
                "model",
                f"privacy.level cannot take the {type(layer).__name__} in {name!r}: {reason}. Use GroupNorm instead: "
                "set model.norm: group for resnet18, or pass your own network through "
                "opacus.validators.ModuleValidator.fix.",
            )


def _check_secure_sum(settings: Settings, cohort: int, clients: int) -> None:
    if not 2 <= cohort <= MOST_SITES:
        _refuse(
            "privacy.secure_sum", f"it takes 2 to {MOST_SITES:,} clients, not {cohort:,}. Change clients_per_round."
        )
    if settings.compression:
        _refuse(
            "compression",
            "secure aggregation masks every value in full, so nothing would be saved. Remove one of them.",
        )
    if settings.attack and settings.attack.alters_updates:
        _refuse(
            "attack",
            "it alters single updates, which secure aggregation hides. Simulate it without privacy.secure_sum.",
        )
    if settings.privacy_level == "client" and cohort < clients:
        _refuse(
            "privacy.secure_sum",
            "whether a sampled cohort reaches the threshold depends on who was drawn, which client-level epsilon "
            "does not allow for. Set clients_per_round: all, or remove it.",
        )


def _refuse(key: str, problem: str) -> NoReturn:
    raise SettingError(key, problem)


def require_weights_sent(request: Request, key: str) -> None:
    """A site can work out its update only from weights that it was sent."""
    needed = declared_weights(request).keys() & request.round.weights.keys()
    for client, instruction in request.instructions.items():
        if missing := needed - instruction.get(WEIGHTS, {}).keys():
            raise RunError(
                f"round {request.round.number}: {key} needs each client to know its update, but the strategy expects "
                f"{min(missing)!r} from {client} without sending it as part of {WEIGHTS!r}. Send it, or remove {key}."
            )


def declared_weights(request: Request) -> Weights:
    return tensors_of(request.expected[WEIGHTS].like) or {}

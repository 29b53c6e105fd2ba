"""One of Flower's own strategies inside fedsim's loop, with its robust rules held to the bad clients planned for."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, Protocol, runtime_checkable

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy import Bulyan, FedAvg, FedMedian, FedTrimmedAvg, MultiKrum
from flwr.serverapp.strategy import Strategy as FlowerStrategy

from fedsim.common.errors import RunError, SettingError
from fedsim.common.parts import WEIGHTS, Parts, Weights, apply_change, as_vector, clip_rows, from_vector, map_tensors
from fedsim.core.client import Client
from fedsim.core.flower import internals, records
from fedsim.core.flower.grid import InProcessGrid, node_ids
from fedsim.core.round import RESERVED_METRICS, Round, Updates
from fedsim.core.strategy import Strategy

logger = logging.getLogger("fedsim")
_MOST_POLLS = 10
_MINIMA = "min_train_nodes", "min_available_nodes"
_CLIPPING_NORM, _NORM_BIT = "clipping_norm", "norm_bit"  # the keys by which Flower's wrappers and mods talk
_CHANGED_CONFIG = "changed config"  # with a space, so that it is no attribute's name
_PRIVACY_WRAPPERS = (
    flower.DifferentialPrivacyClientSideAdaptiveClipping,
    flower.DifferentialPrivacyClientSideFixedClipping,
    flower.DifferentialPrivacyServerSideAdaptiveClipping,
    flower.DifferentialPrivacyServerSideFixedClipping,
)


@runtime_checkable
class RunsAnApp(Protocol):
    """A client that gives a Flower app the config which a ServerApp would pass to its strategy."""

    def train_config(self, round: int) -> dict[str, Any]: ...


class StockStrategy(Strategy):
    """The stock strategy sees fedsim's cohort as its whole grid, and only the replies that passed fedsim's checks."""

    def __init__(self, stock: FlowerStrategy, client_is_default: bool) -> None:
        self._stock = stock
        self._warn_of_config = client_is_default
        self._app: RunsAnApp | None = None
        # Flower passes one config to every round, so a strategy's change to it lasts.
        self._changed_config: dict[str, Any] = {}
        self._nodes: dict[str, int] = {}
        self._sent: dict[str, Message] = {}
        self._instructions: dict[str, Parts] = {}

    @property
    def needs_losses(self) -> bool:
        return self._option("train_loss_key", None) is not None

    @property
    def adds_noise(self) -> bool:
        """Whether one of Flower's privacy wrappers is inside it. They draw from the global generators."""
        return any(isinstance(layer, _PRIVACY_WRAPPERS) for layer in self._layers())

    def setup(self, round: Round) -> None:
        self._nodes = dict(zip(round.clients, node_ids(len(round.clients)), strict=True))
        for option in _MINIMA:
            if (needed := self._option(option, 0)) > round.clients_per_round:
                raise ValueError(
                    f"{option} is {needed}, so Flower would wait for ever on {round.clients_per_round} clients a "
                    f"round. Lower strategy.{option}, or raise clients_per_round"
                )
        self._defences = StockDefences(self._layers(), round.clients_per_round)
        share, least = self._option("fraction_train", 1), self._option("min_train_nodes", 1)
        cohort = max(int(round.clients_per_round * share), least)
        if self.adds_noise and (assumed := self._option("num_sampled_clients", 0)) > cohort:
            raise SettingError(
                "strategy.num_sampled_clients",
                f"it is {assumed}, and a round trains {cohort} clients, so the noise would be too small. "
                f"Set it to {cohort}.",
            )
        for layer in self._layers():
            for hook in ("configure_evaluate", "aggregate_evaluate"):
                if not getattr(type(layer), hook).__module__.startswith("flwr."):
                    logger.warning("fedsim does the evaluation, so %s.%s is not called.", type(layer).__name__, hook)

    def equip(self, client: Client, round: Round) -> None:
        if isinstance(client, RunsAnApp):
            self._app, self._warn_of_config = client, True

    def select(self, round: Round) -> Sequence[str]:
        if any(self._option(option, 0) > round.clients_per_round for option in _MINIMA):
            return []  # too few devices are online
        clients = {self._nodes[client]: client for client in super().select(round)}
        arrays = records.to_record(_without_bfloat16(round.weights))
        usual = self._app.train_config(round.number) if self._app else {}
        config = ConfigRecord(usual | self._changed_config)
        with _as_flower_server():
            messages = list(self._stock.configure_train(round.number, arrays, config, _Cohort(list(clients))))
        self._changed_config = _differing({key: config[key] for key in config if key != records.ROUND}, usual)
        messages.sort(key=lambda message: message.metadata.dst_node_id)
        self._sent = {clients[message.metadata.dst_node_id]: message for message in messages}
        contents = {id(message.content): message.content for message in messages}
        decoded = {key: self._instruction(content, round.weights, usual) for key, content in contents.items()}
        self._instructions = {client: decoded[id(message.content)] for client, message in self._sent.items()}
        return list(self._sent)

    def instruct(self, round: Round, client: str) -> Parts:
        return self._instructions[client]

    def instruct_evaluation(self, round: Round, client: str) -> Parts:
        return {WEIGHTS: round.weights}

    def aggregate(self, updates: Updates) -> Weights | None:
        if not self._defences.allow(updates):
            return None
        replies = []
        changes = updates.part(WEIGHTS).each()
        # Flower sizes its noise for equal weights, so a larger client would be less protected.
        weights = [1] * len(updates) if self.adds_noise else updates.examples
        for client, examples, loss in zip(updates.clients, weights, _losses(updates), strict=True):
            instruction = self._instructions[client]
            metrics = MetricRecord({self._option("weighted_by_key", records.EXAMPLES): examples})
            if _CLIPPING_NORM in instruction:
                trained, is_clipped = _clipped(instruction, changes[client])
                metrics[_NORM_BIT] = int(is_clipped)
            else:
                trained = apply_change(instruction[WEIGHTS], changes[client])
            if loss is not None:
                metrics[self._option("train_loss_key", records.LOSS)] = loss
            arrays = records.to_record(_without_bfloat16(trained))
            content = RecordDict({self._option("arrayrecord_key", "arrays"): arrays, "metrics": metrics})
            replies.append(Message(content, reply_to=self._sent[client]))
        with _as_flower_server(), self._defences.at_planned_strength(len(replies)):
            result, found = self._stock.aggregate_train(updates.round.number, replies)
        known = RESERVED_METRICS.union(*(records.metrics_of(reply.content) for reply in replies))
        own = {name: value for name, value in (found or {}).items() if name not in known}
        updates.round.record(**{name: value for name, value in own.items() if isinstance(value, int | float)})
        if not isinstance(result, ArrayRecord):
            return None
        # In float64 the difference is exact, so adding it back gives just what Flower computed.
        old = updates.round.weights
        return {name: new.double() - old[name].double() for name, new in records.from_record(result).items()}

    def state_dict(self) -> dict[str, Any]:
        return {
            "." * depth + name: value
            for depth, layer in enumerate(self._layers())
            for name, value in vars(layer).items()
            if not isinstance(value, FlowerStrategy)
        } | ({_CHANGED_CONFIG: self._changed_config} if self._changed_config else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        layers, state = list(self._layers()), dict(state)
        self._changed_config = state.pop(_CHANGED_CONFIG, {})
        for key, value in state.items():
            vars(layers[key.count(".")])[key.lstrip(".")] = value

    def _layers(self) -> Iterator[FlowerStrategy]:
        """The stock strategy, and those that it wraps."""
        layer: Any = self._stock
        while layer is not None:
            yield layer
            layer = next((value for value in vars(layer).values() if isinstance(value, FlowerStrategy)), None)

    def _option(self, name: str, default: Any) -> Any:
        return next((getattr(layer, name) for layer in self._layers() if hasattr(layer, name)), default)

    def _instruction(self, content: RecordDict, weights: Weights, usual: dict[str, Any]) -> Parts:
        """The `usual` config does not travel, because the app's client adds it."""
        parts = _differing(records.decode_parts(content), usual)
        parts[WEIGHTS] = {name: tensor.to(weights[name].dtype) for name, tensor in parts[WEIGHTS].items()}
        if self._warn_of_config and (unread := sorted(parts.keys() - {WEIGHTS, _CLIPPING_NORM, *usual})):
            self._warn_of_config = False
            problem = (
                "has an effect only if your app reads it from the message's config."
                if self._app
                else "the default client does not read. Set `client` to one that does."
            )
            logger.warning("%s sends %s, which %s", type(self._stock).__name__, ", ".join(unread), problem)
        return parts


def _differing(config: dict[str, Any], usual: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in usual or value != usual[key]}


class _Cohort(InProcessGrid):
    """A grid that can only be sampled from."""

    def __init__(self, nodes: list[int]) -> None:
        super().__init__(nodes, self._refuse)
        self._polls = 0

    def get_node_ids(self) -> list[int]:
        self._polls += 1
        if self._polls > _MOST_POLLS:
            raise ValueError("it keeps waiting for more nodes than clients_per_round gives it")
        return super().get_node_ids()

    def push_messages(self, messages: Any) -> NoReturn:
        self._refuse(messages)

    def _refuse(self, message: Any) -> NoReturn:
        raise ValueError("it sends messages of its own, and fedsim carries only those that configure_train returns")


@contextmanager
def _as_flower_server() -> Iterator[None]:
    flower_log = logging.getLogger("flwr")
    level = flower_log.level
    flower_log.setLevel(logging.WARNING)  # Flower logs several lines a round
    try:
        with internals.server_identity():
            yield
    finally:
        flower_log.setLevel(level)


def _losses(updates: Updates) -> Sequence[float | None]:
    try:
        return updates.losses
    except RunError:  # privacy hides them, and most of Flower's strategies only log them
        return [None] * len(updates)


def _clipped(instruction: Parts, change: Weights) -> tuple[Weights, bool]:
    """The weights after a clipped change, and whether the change was too long.

    Flower's client-side wrappers only send a norm. They leave the clipping to a mod, which fedsim's clients lack.
    """
    sent, norm, vector = instruction[WEIGHTS], instruction[_CLIPPING_NORM], as_vector(change)
    is_long = bool(vector.norm() > norm)
    steps = from_vector(clip_rows(vector, norm), change) if is_long else change
    # Rounding a count to the nearest integer, or a weight to bfloat16, could lengthen the change again.
    steps = {name: step if sent[name].is_floating_point() else step.trunc() for name, step in steps.items()}
    return apply_change(_without_bfloat16(sent), steps), is_long


def _without_bfloat16(weights: Weights) -> Weights:
    """Flower's strategies compute in numpy, which has no bfloat16."""
    return map_tensors(lambda tensor: tensor.float() if tensor.dtype == torch.bfloat16 else tensor, weights)


BAD_SHARE = 0.2
"""The share of a cohort that a robust strategy assumes to be bad, unless the scenario says otherwise."""


def count_bad(share: float, cohort: int) -> int:
    """How many bad clients to plan for: a share of the cohort, rounded down, and at least 1 unless the share is 0."""
    if not share:
        return 0
    count = int(share * cohort + 1e-9)  # 0.29 x 100 is a little under 29
    return max(count, 1)


def has_enough_replies(updates: Updates, needed: int) -> bool:
    """Whether the round has the `needed` number of replies. If not, it logs a warning and records `skipped_round`."""
    if len(updates) >= needed:
        return True
    message = "Round %d: the model is not updated. The strategy needs %d replies to withstand bad clients, and has %d."
    logger.warning(message, updates.round.number, needed, len(updates))
    updates.round.record(skipped_round=updates.round.number)
    return False


class StockDefences:
    """Flower's robust rules size themselves by the replies that arrive, so dropouts can turn them into a mean."""

    def __init__(self, layers: Iterable[FlowerStrategy], clients_per_round: int) -> None:
        self._planned = {
            layer: max(int(clients_per_round * layer.fraction_train), layer.min_train_nodes)
            for layer in layers
            if isinstance(layer, FedTrimmedAvg | FedMedian | MultiKrum | Bulyan)
        }
        for rule, planned in self._planned.items():
            if planned < (needed := _replies_needed(rule, planned)):
                raise SettingError(
                    "strategy",
                    f"{type(rule).__name__} needs {needed} replies a round to withstand bad clients, and asks for "
                    f"{planned}. Raise clients_per_round or strategy.fraction_train, or choose another strategy.",
                )

    def allow(self, updates: Updates) -> bool:
        needs = (_replies_needed(rule, planned) for rule, planned in self._planned.items())
        return has_enough_replies(updates, max(needs, default=0))

    @contextmanager
    def at_planned_strength(self, replies: int) -> Iterator[None]:
        """Meanwhile a trimmed mean of this many replies cuts as many as it would of the planned cohort."""
        stated = {rule: rule.beta for rule in self._planned if isinstance(rule, FedTrimmedAvg)}
        for rule, beta in stated.items():
            # Flower rounds beta x replies down. The quarter survives that, and keeps beta under a half.
            rule.beta = (count_bad(beta, max(self._planned[rule], replies)) + 0.25) / replies
        try:
            yield
        finally:
            for rule, beta in stated.items():
                rule.beta = beta


def _replies_needed(rule: FedAvg, planned: int) -> int:
    if isinstance(rule, Bulyan):
        return 4 * rule.num_malicious_nodes + 3
    if isinstance(rule, MultiKrum):
        bad = rule.num_malicious_nodes
        # A score covers the n - bad - 2 nearest replies, or one. Were they fewer than `bad`, all could be bad too.
        scoring = 2 * bad + (2 if bad > 1 else 1)
        return max(scoring, rule.num_nodes_to_select + bad) if bad else 1
    return 2 * count_bad(rule.beta if isinstance(rule, FedTrimmedAvg) else BAD_SHARE, planned) + 1

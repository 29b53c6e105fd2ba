"""Everything that a scenario describes, built and checked but not yet run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch

from fedsim.addons.addon import Addon
from fedsim.addons.assembling import Assembly, keep_noise
from fedsim.base.client import Client
from fedsim.base.stock import adds_flowers_noise
from fedsim.base.strategy import Strategy
from fedsim.data.loading import Load, load_partition
from fedsim.data.partition import Partition
from fedsim.data.pooling import shared
from fedsim.data.preparation import Preparation
from fedsim.data.summaries import Pool
from fedsim.data.tokens import Encoder
from fedsim.devices.fleet import Fleet
from fedsim.engine.defaults import fixed_rate, leaves_rounds_open, with_default_head
from fedsim.engine.method import Method, build_method
from fedsim.engine.model_selection import require_validation_rows, resolve_selection
from fedsim.engine.options import build_fleet, refuse_simulated, with_options
from fedsim.errors import SettingError, blaming
from fedsim.exchange.round import Round
from fedsim.models.estimator import Estimator
from fedsim.models.model import Model, build_model, encoder_of, packaged_class
from fedsim.parts import Weights, tensors_sha256
from fedsim.randomness import SecretSeed, keyed_globals, mark_forward_passes
from fedsim.runtimes import DEPLOYMENT, RAY
from fedsim.runtimes.plan import Plan, make_plan
from fedsim.runtimes.ray.connection import check_ray
from fedsim.scenario import plugins, schema
from fedsim.scenario.document import Document, dotted, with_defaults
from fedsim.scenario.plugins import Plugin
from fedsim.scenario.schema import Settings, TrainSettings
from fedsim.store.identity import Identity
from fedsim.store.migration import earlier_model_defaults
from fedsim.topology.resolving import file_digests, refuse_unused, resolve_topology
from fedsim.training.plain import say_if_on_cpu

if TYPE_CHECKING:
    from fedsim.topology.schedule import Topology


@dataclass
class Federation:
    settings: Settings
    """With every default and `auto` resolved."""
    partition: Partition
    strategy: Strategy
    client: Client
    plan: Plan
    code: dict[str, str]
    topology: "Topology | None" = None
    fleet: Fleet | None = None
    agreement: dict[str, Any] | None = None
    """What a deployment's sites agreed about their data."""
    addons: list[Addon] = field(default_factory=list)
    stated: frozenset[str] = frozenset()
    """The dotted keys that the scenario sets, and does not leave to a default."""
    pool: Pool = field(default_factory=Pool)
    """Where the clients' summaries met. It knows what they withheld, and what a deployment would ask for."""
    secret: SecretSeed | None = field(default=None, repr=False)
    """What a deployed server's hooks or a simulation's privacy noise follow."""
    keeps_preparation: bool = False
    has_default_rounds: bool = False

    @property
    def quorum(self) -> int:
        """Client-level privacy noises every round, also one with no reply."""
        return 0 if self.settings.privacy_level == "client" else self.settings.quorum

    @property
    def is_personalised(self) -> bool:
        return self.strategy.personalised or self.client.personalised

    @property
    def trains_global_model(self) -> bool:
        """A client with its own `work` may only use the model, and a rate of 0 asks for no more than an evaluation."""
        has_model = self.strategy.has_global_model and bool(self.client.model.parameters)
        return has_model and self.settings.train.lr > 0 and not (self.is_personalised or self.client.overrides("work"))

    @property
    def outputs(self) -> tuple[str, ...]:
        packaged = self.client.model.packaged
        saved = [packaged.output] if packaged and not self.client.unsavable else []
        return tuple(dict.fromkeys([*self.strategy.outputs, *self.client.outputs, *saved]))

    def initial_weights(self) -> Weights:
        return self.client.model.initial_weights() if self.strategy.has_global_model else {}

    def round(self, number: int, weights: Weights) -> Round:
        round = make_round(self.settings, self.partition.clients, self.client.model, self.topology, number, weights)
        round.rows, round.speeds = self.partition.train.sizes, self.fleet.speed if self.fleet else None
        if self.secret and (self.settings.runtime.name == DEPLOYMENT or adds_flowers_noise(self.strategy)):
            round.hook_secret = self.secret
        return round

    @cached_property
    def identity(self) -> Identity:
        data = self.partition.dataset
        tensors: Weights = {}
        for side in ("train", "validation", "test"):
            rows, owners = getattr(data, side), getattr(self.partition, side).owners
            tensors |= {f"{side} x": rows.x, f"{side} y": rows.y, f"{side} owners": torch.from_numpy(owners)}
        tensors["clients"] = torch.frombuffer(
            bytearray(repr(tuple(self.partition.clients)).encode()), dtype=torch.uint8
        )
        facts: dict[str, Any] = {"task": data.preparation.task, "shape": list(data.shape), "classes": data.classes}
        facts["sha256"] = None if self.partition.is_remote else tensors_sha256(tensors)
        facts |= {"written": data.fingerprint} if data.fingerprint else {}
        settings, preparation = self.settings.model_dump(), data.preparation.model_dump()
        secret = hex(self.secret) if self.secret else None
        return Identity(
            settings,
            facts,
            self.code,
            preparation,
            self.is_personalised,
            self.agreement,
            secret,
            self.keeps_preparation,
            self.has_default_rounds,
        )


def build_federation(
    document: Document,
    stored: Identity | None = None,
    autos: dict[str, Any] | None = None,
    load: Load | None = None,
) -> Federation:
    """`stored` is the run to resume. What it left to a default keeps the value it had."""
    earlier = stored.settings if stored else None
    kept = Preparation(**stored.preparation) if stored and stored.keeps_preparation else None
    with document.locating():
        settings, method = _settings_and_method(document, earlier)
        check_ray(settings.runtime, document.inherited)
        for key, value in (earlier["runtime"] if earlier else autos or {}).items():
            is_left_to_ray = key in ("address", "workers") and settings.runtime.name == RAY
            if getattr(settings.runtime, key) == "auto" and not is_left_to_ray:
                setattr(settings.runtime, key, value)
        schedule = settings.train.schedule
        if schedule.name != "constant" and schedule.horizon is None:
            schedule.horizon = (earlier and earlier["train"]["schedule"]["horizon"]) or settings.rounds
        keep_noise(settings, earlier)
        has_default_rounds = leaves_rounds_open(document, method, stored)
        resolve_selection(settings, method.strategy, method.client, has_default_rounds)
        if settings.attack and not settings.evaluate.divergence:
            settings.evaluate.divergence = "record"
        secret = _secret(settings, document, method, stored)
        federation = _build(settings, document, method, load or partial(load_partition, earlier=kept), secret)
        if not load:  # else the rows are one site's, or at the sites
            require_validation_rows(federation.settings, len(federation.partition.dataset.validation))
    federation.keeps_preparation, federation.has_default_rounds = kept is not None, has_default_rounds
    return federation


def _secret(settings: Settings, document: Document, method: Method, stored: Identity | None) -> SecretSeed | None:
    if stored and stored.secret:
        return SecretSeed(stored.secret, 16)
    if settings.runtime.name == DEPLOYMENT:
        return SecretSeed.create()
    is_seeded = stored or ("seed" in document.values and "seed" not in document.inherited)
    adds_noise = settings.privacy_level or adds_flowers_noise(method.strategy)
    return SecretSeed.create() if adds_noise and not is_seeded else None


def resolve_code(document: Document) -> tuple[dict[str, Any], dict[str, str]]:
    """The blocks that may name the user's files, resolved with no data, and a digest of each file of code."""
    settings, method = _settings_and_method(document)
    model_plugin, _ = _resolve_before_data(settings, document, method)
    _, code = with_options(method.strategy, method.client, settings, document)
    chosen = {"strategy": method.strategy_plugin, "client": method.client_plugin, "model": model_plugin}
    blocks = {key: plugin.resolved.model_dump() for key, plugin in chosen.items()}
    code |= {path: digest for plugin in chosen.values() for path, digest in plugin.digests().items()}
    if not isinstance(optimizer := settings.train.optimizer, str):
        blocks["train"] = (document.values.get("train") or {}) | {"optimizer": optimizer.model_dump()}
    return blocks | settings.model_dump(include={"topology", "selection", "server"}), code


def _settings_and_method(document: Document, earlier: dict[str, Any] | None = None) -> tuple[Settings, Method]:
    """What the scenario leaves out comes from the method, or else from the model."""
    method = build_method(schema.validate(document.values), document)
    values = with_defaults(document.values, method.defaults())
    model = (values.get("model") or {}).get("name")
    values = with_defaults(values, earlier_model_defaults(model, earlier, document.has_format_1_defaults))
    if "clients" not in (document.values.get("partition") or {}):
        document.inherited.add("partition.clients")  # a method's own number lapses under a partition that takes none
    return schema.validate(with_defaults(values, _model_defaults(schema.validate(values), document))), method


def _model_defaults(settings: Settings, document: Document) -> dict[str, Any]:
    packaged = settings.model.name is not None and packaged_class(
        plugins.resolve("model", settings.model, "", document)
    )
    return packaged.defaults(settings.train) if packaged else {}


def _resolve_before_data(settings: Settings, document: Document, method: Method) -> tuple[Plugin, Encoder | None]:
    """The model's code, and its encoder if it has one. It fills in `settings.topology`."""
    strategy, client, strategy_plugin, _ = method
    if settings.runtime.name == DEPLOYMENT:
        refuse_simulated(strategy, client, strategy_plugin.code.name, settings)
    if settings.topology and not strategy.uses_topology:
        refuse_unused(strategy_plugin.code.name, document)
    settings.topology = resolve_topology(settings.topology, document) if strategy.uses_topology else None
    default_model = client.default_model or ("lstm" if settings.data.task == "next-character" else "mlp")
    model_plugin = plugins.resolve("model", settings.model, default_model, document)
    encoder = encoder_of(model_plugin)
    return model_plugin.pin(encoder.pinned()) if encoder else model_plugin, encoder


def _build(settings: Settings, document: Document, method: Method, load: Load, secret: SecretSeed | None) -> Federation:
    seed = settings.seed
    strategy, client, strategy_plugin, client_plugin = method
    model_plugin, encoder = _resolve_before_data(settings, document, method)
    strategy, options_code = with_options(strategy, client, settings, document)
    loaded = load(settings, document, encoder, client.as_written)
    partition, preparation = loaded.partition, loaded.partition.dataset.preparation
    partition = shared(partition) if client.shares_rows else partition
    cohort = _cohort_size(settings, len(partition.clients))
    defaults = None if document.has_format_1_defaults else partition.dataset.defaults
    model_plugin = with_default_head(model_plugin, defaults)
    model = build_model(model_plugin, preparation, seed, settings.runtime, client.device_obstacle)
    usual_lr = fixed_rate(preparation)
    if "lr" not in settings.train.model_fields_set:
        settings.train.lr = defaults.lr if defaults and not isinstance(model.module, Estimator) else usual_lr
    _check_trainable(model, client, settings, usual_lr)
    with keyed_globals(seed, "set up client"):
        client.bind(model, settings.train)
    is_sealed = settings.privacy_level == "example"  # only DP-SGD reads the training rows
    say_if_on_cpu(model, settings.train, is_sealed)
    readable = partition.dataset.sides[1:] if is_sealed else partition.dataset.sides
    for rows in () if partition.is_remote else filter(len, readable):
        with blaming("client", "checking the rows"):
            client.check(rows)

    assembly = Assembly(settings, client, partition, cohort, document.inherited, secret)
    partition = assembly.partition
    plan = make_plan(settings.runtime, client, partition, cohort)
    if settings.runtime.name == DEPLOYMENT:
        mark_forward_passes(model.module)
    runtime: dict[str, Any] = {"chunk": plan.chunk, "threads": plan.threads}
    runtime |= {} if settings.runtime.name == RAY else {"workers": plan.workers}  # only the cluster can say
    runtime["device"] = model.accelerator.device
    chosen = {"strategy": strategy_plugin, "client": client_plugin, "model": model_plugin}
    resolved = {key: plugin.resolved for key, plugin in chosen.items()} | {
        "data": loaded.data,
        "partition": loaded.choice,
        "clients_per_round": cohort,
        "runtime": settings.runtime.model_copy(update=runtime),
    }
    code = loaded.code | {path: digest for plugin in chosen.values() for path, digest in plugin.digests().items()}
    topology = build_topology(settings, partition.clients)
    code |= file_digests(topology.settings) if topology else {}
    federation = Federation(settings.model_copy(update=resolved), partition, strategy, client, plan, code, topology)
    federation.fleet = build_fleet(strategy, client, settings, partition.clients)
    federation.code |= options_code
    federation.pool, federation.secret = loaded.pool, secret
    federation.stated = frozenset(dotted(document.values))
    with blaming("strategy", f"setting up {strategy_plugin.code.name}"), keyed_globals(seed, "setup"):
        strategy.setup(start := federation.round(0, federation.initial_weights()))
        strategy.equip(client, start)
    federation.addons = assembly.wrap(strategy, start)
    federation.strategy = [strategy, *federation.addons][-1]
    return federation


def make_round(
    settings: Settings, clients: Sequence[str], model: Model, topology: "Topology | None", number: int, weights: Weights
) -> Round:
    cohort, buffers = int(settings.clients_per_round), frozenset(model.buffers)
    dtype = getattr(torch, settings.runtime.precision)
    return Round(number, weights, clients, cohort, settings.seed, buffers, model, topology, dtype, settings.rounds)


def build_topology(settings: Settings, clients: Sequence[str]) -> "Topology | None":
    """The graph of a resolved scenario, if it has one."""
    if settings.topology is None:
        return None
    from fedsim.topology.schedule import Topology  # networkx is slow to import

    return Topology(settings.topology, clients, settings.seed)


def _check_trainable(model: Model, client: Client, settings: Settings, usual_lr: float) -> None:
    if model.packaged and model.packaged.private and not client.keeps_private:
        raise SettingError(
            "model.head", f"{type(client).__name__} cannot keep a part of the model to itself. Use shared or frozen."
        )
    if client.overrides("work"):
        return
    if model.preparation.task == "none" and not client.overrides("loss"):
        raise SettingError("data.task", "it is none, so there is nothing to learn. Remove it, and name a data.label.")
    if not model.parameters:
        raise SettingError("model", f"{settings.model.name} has nothing to train. Name a model, such as mlp.")
    if not isinstance(model.module, Estimator):
        return
    if client.overrides("loss", "penalty"):
        raise SettingError(
            "model", f"an estimator cannot follow the loss of {type(client).__name__}. Use linear or mlp."
        )
    usual = TrainSettings(epochs=settings.train.epochs, lr=usual_lr).model_dump()
    if unheard := [key for key, value in settings.train.model_dump().items() if value != usual[key]]:
        raise SettingError(
            f"train.{unheard[0]}", "an estimator takes only train.epochs. Set its own options in `model`."
        )


def _cohort_size(settings: Settings, clients: int) -> int:
    cohort = clients if settings.clients_per_round == "all" else settings.clients_per_round
    if cohort > clients:
        raise SettingError(
            "clients_per_round",
            f"it is {cohort}, but there are only {clients} clients. Lower it to {clients}, or raise partition.clients.",
        )
    if settings.quorum > cohort:
        raise SettingError(
            "quorum",
            f"it is {settings.quorum}, but a round has only {cohort} clients. "
            f"Lower it to {cohort}, or raise clients_per_round.",
        )
    return cohort

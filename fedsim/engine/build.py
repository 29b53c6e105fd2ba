"""From a scenario to its `Federation`."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch

from fedsim.common.errors import InputError, SettingError, blaming
from fedsim.common.floor import MAX_SITES, Floor
from fedsim.common.randomness import SecretSeed, keyed_globals, mark_forward_passes
from fedsim.common.registry import RAY
from fedsim.common.trust import require_trust
from fedsim.core.client import Client
from fedsim.core.round import Round
from fedsim.core.spec import EACH_STEP_HOOKS, MethodSpec
from fedsim.core.strategy import Strategy
from fedsim.core.topology.resolving import file_digests, refuse_unused, resolve_topology
from fedsim.data.datasets import NotAsGiven, require_stackable
from fedsim.data.federated import Partition
from fedsim.data.loader import Load, Loaded, load_partition
from fedsim.data.own_code import data_plugins
from fedsim.data.preprocessor import Preprocessor, TrainingDefaults
from fedsim.data.server_rows import with_server_source
from fedsim.data.tokens import Encoder
from fedsim.engine.evaluator import require_validation_rows, resolve_selection
from fedsim.engine.method import Method, build_fleet, build_method, build_task, resolve_method, with_options
from fedsim.engine.unseen import check_unseen
from fedsim.models.build import DoesNotFit, build_model, encoder_of, pretrained_class
from fedsim.models.estimator import Estimator
from fedsim.models.model import Model
from fedsim.runtimes.federation import Federation
from fedsim.runtimes.plan import make_plan
from fedsim.runtimes.ray.cluster import check_ray
from fedsim.runtimes.runtime import runtime_named
from fedsim.scenario import plugins, schema
from fedsim.scenario.block import Choice
from fedsim.scenario.data import NO_DATA
from fedsim.scenario.document import Document, dotted, with_defaults
from fedsim.scenario.plugins import Plugin
from fedsim.scenario.schema import Settings
from fedsim.scenario.train import TrainSettings
from fedsim.store.identity import Identity
from fedsim.store.migration import earlier_method_defaults, earlier_model_defaults
from fedsim.tasks.unlabelled import Unlabelled
from fedsim.training.binding import bind_client
from fedsim.transforms.attacks import poisoned
from fedsim.transforms.build import build_transforms, keep_noise, resolve_transforms
from fedsim.transforms.every_client import require_every_client, resolve_secure_sum, sees_each_site
from fedsim.transforms.soundness import check_settings
from fedsim.transforms.transform import Transform, client_halves

logger = logging.getLogger("fedsim")


def build_federation(
    document: Document, stored: Identity | None = None, autos: dict[str, Any] | None = None, load: Load | None = None
) -> Federation:
    """`stored` is the run to resume. What it left to a default keeps the value it had."""
    earlier = stored.settings if stored else None
    kept = Preprocessor(**stored.preparation) if stored and stored.keeps_preparation else None
    with document.locating():
        settings, method = _settings_and_method(document, earlier)
        check_ray(settings.runtime, document.inherited)
        for key, value in (earlier["runtime"] if earlier else autos or {}).items():
            is_left_to_ray = key in ("address", "workers") and settings.runtime.name == RAY
            if getattr(settings.runtime, key) == "auto" and not is_left_to_ray:
                setattr(settings.runtime, key, value)
        horizon = (earlier and earlier["train"]["schedule"]["horizon"]) or settings.rounds
        settings.train.schedule = settings.train.schedule.resolved(horizon, document.inherited)
        keep_noise(settings, earlier)
        has_default_rounds = leaves_rounds_open(document, method, stored)
        resolve_selection(settings, method.spec, has_default_rounds)
        if settings.attack and not settings.evaluate.divergence:
            settings.evaluate.divergence = "record"
        secret = _secret(settings, document, method, stored)
        federation = _build(settings, document, method, load or partial(load_partition, earlier=kept), secret)
        if not load:  # else the rows are one site's, or at the sites
            require_validation_rows(federation.settings, len(federation.partition.dataset.validation))
    federation.keeps_preparation, federation.has_default_rounds = kept is not None, has_default_rounds
    federation.document = document
    return federation


def _secret(settings: Settings, document: Document, method: Method, stored: Identity | None) -> SecretSeed | None:
    if stored and stored.secret:
        return SecretSeed(stored.secret, 16)
    if runtime_named(settings.runtime.name).keeps_secrets:
        return SecretSeed.create()
    is_seeded = stored or ("seed" in document.values and "seed" not in document.inherited)
    adds_noise = settings.privacy_level or method.spec.adds_flowers_noise
    return SecretSeed.create() if adds_noise and not is_seeded else None


def resolve_code(document: Document) -> tuple[dict[str, Any], dict[str, str]]:
    """The blocks that may name the user's files, resolved with no data, and a digest of each file of code."""
    settings, method = _settings_and_method(document)
    model_plugin, _ = _resolve_before_data(settings, document, method)
    _, code = with_options(method.strategy, method.spec, settings, document)
    chosen = {"strategy": method.strategy_plugin, "client": method.client_plugin, "model": model_plugin}
    blocks = {key: plugin.resolved.model_dump() for key, plugin in chosen.items()}
    of_data = data_plugins(settings.data, document)
    blocks["data"] = {key: plugin.resolved.model_dump() for key, plugin in of_data.items()}
    code |= _digests([*chosen.values(), *of_data.values(), *resolve_transforms(settings, document)])
    if not isinstance(optimizer := settings.train.optimizer, str):
        blocks["train"] = (document.values.get("train") or {}) | {"optimizer": optimizer.model_dump()}
    return blocks | settings.model_dump(include={"topology", "selection", "server", "transforms"}), code


def method_spec(document: Document) -> MethodSpec:
    return _settings_and_method(document)[1].spec


def _settings_and_method(document: Document, earlier: dict[str, Any] | None = None) -> tuple[Settings, Method]:
    """What the scenario leaves out comes from the method, or else from the model."""
    values = document.values
    if earlier:
        for plugin in resolve_method(schema.validate(values), document):
            values = with_defaults(values, earlier_method_defaults(plugin, earlier))
    method = build_method(schema.validate(values), document)
    values = with_defaults(values, method.defaults())
    model = (values.get("model") or {}).get("name")
    values = with_defaults(values, earlier_model_defaults(model, earlier, document.has_format_1_defaults))
    if "clients" not in (document.values.get("partition") or {}):
        document.inherited.add("partition.clients")  # a method's own number lapses under a partition that takes none
    return schema.validate(with_defaults(values, _model_defaults(schema.validate(values), document))), method


def _model_defaults(settings: Settings, document: Document) -> dict[str, Any]:
    if settings.model.name is None:
        return {}
    pretrained = pretrained_class(plugin := plugins.resolve("model", settings.model, "", document))
    if not pretrained:
        return {}
    require_trust("loads a pretrained model")
    return pretrained.defaults(plugin.arguments, settings.train)


def _resolve_before_data(settings: Settings, document: Document, method: Method) -> tuple[Plugin, Encoder | None]:
    """The model's code, and its encoder if it has one. It fills in `settings.topology`."""
    spec = method.spec
    runtime_named(settings.runtime.name).check_method(spec, settings)
    if settings.topology and not spec.uses_topology:
        refuse_unused(spec.name, document)
    settings.topology = resolve_topology(settings.topology, document) if spec.uses_topology else None
    default_model = spec.default_model or ("lstm" if settings.data.task == "next-character" else "mlp")
    model_plugin = plugins.resolve("model", settings.model, default_model, document)
    encoder = encoder_of(model_plugin)
    return model_plugin.pin(encoder.pinned()) if encoder else model_plugin, encoder


def _build(settings: Settings, document: Document, method: Method, load: Load, secret: SecretSeed | None) -> Federation:
    seed, client, spec = settings.seed, method.client, method.spec
    keeps_secrets = runtime_named(settings.runtime.name).keeps_secrets
    model_plugin, encoder = _resolve_before_data(settings, document, method)
    strategy, code = with_options(method.strategy, spec, settings, document)
    if settings.data.is_the_clients_own and not spec.loads_own_data:
        raise SettingError("data", NO_DATA)
    _check_own_data_code(settings, spec)
    loaded, model_plugin, model = _rows_and_model(settings, document, spec, load, model_plugin, encoder)
    if any(map(torch.nn.parameter.is_lazy, model.module.parameters())):
        problem = "it has lazy layers that no batch has run through, as none can at a real server under your own task"
        raise SettingError("model", f"{problem}. Give their sizes, for which your class may take `inputs`.")
    loaded = with_server_source(loaded, settings, document, encoder, spec.as_written)
    data = cast(Partition, loaded.partition).shared() if spec.shares_rows else loaded.partition
    settings.clients_per_round = cohort = _cohort_size(settings, len(data.clients))

    defaults = None if document.has_format_1_defaults else data.defaults
    if (form := data.preparation.form) and form.batch_size and "batch_size" not in settings.train.model_fields_set:
        settings.train.batch_size = form.batch_size
    if form and form.shape is None and data.splits:
        require_stackable(data.splits[0], settings.train.batch_size)
    usual_lr = fixed_lr(data.preparation)
    if "lr" not in settings.train.model_fields_set:
        settings.train.lr = defaults.lr if defaults and not isinstance(model.module, Estimator) else usual_lr
    _check_trainable(model, spec, settings, usual_lr)
    is_private = settings.privacy_level == "example"
    with keyed_globals(seed, "set up client"):
        bind_client(client, model, settings.train, is_private)
    for rows in filter(len, data.splits[1:] if is_private else data.splits):  # only DP-SGD reads the training rows
        with blaming("client", "checking the rows"):
            client.check(rows)

    spec = MethodSpec.read(strategy, client, spec.name)
    resolve_secure_sum(settings, spec, len(data.clients), is_deployed=keeps_secrets)
    if spec.pools_sums:
        require_every_client(settings, spec, len(data.clients))
    check_settings(settings, spec, model, cohort, len(data.clients))
    if settings.attack:
        data = poisoned(settings.attack, cast(Partition, data), spec, document.inherited)
    own_transforms = resolve_transforms(settings, document)
    noise_seed = None if keeps_secrets else secret or seed
    transforms = build_transforms(settings, own_transforms, client, spec, data, noise_seed, document.inherited)

    fleet, start = build_fleet(spec, settings, data.clients), first_round(settings, data.clients, model)
    start.rows, start.speeds, start.data = data.sizes["train"], fleet.speed if fleet else None, loaded.server
    start.sees_each_site = sees_each_site(settings, is_deployed=keeps_secrets)
    start.secret = secret if keeps_secrets or spec.adds_flowers_noise else None
    first = set_up(strategy, client, spec, start, f"setting up {spec.name}")
    spec = MethodSpec.read(strategy, client, spec.name, {each.name: each for each in transforms})  # after `setup`
    _check_transforms(transforms, strategy, spec, first)
    _check_validation(settings, loaded, spec)
    if loaded.unseen:
        check_unseen(loaded.unseen, strategy, spec, first)

    plan = make_plan(settings.runtime, client, spec, bool(client_halves(spec, transforms)), data, cohort)
    if keeps_secrets:
        mark_forward_passes(model.module)
    runtime: dict[str, Any] = {"chunk": plan.chunk, "threads": plan.threads, "device": model.accelerator.device}
    runtime |= {} if settings.runtime.name == RAY else {"workers": plan.workers}  # only the cluster can say
    chosen = {"strategy": method.strategy_plugin, "client": method.client_plugin, "model": model_plugin}
    resolved: dict[str, Any] = {key: plugin.resolved for key, plugin in chosen.items()}
    resolved.update(data=loaded.data, partition=loaded.choice, runtime=settings.runtime.model_copy(update=runtime))
    code |= loaded.code | _digests([*chosen.values(), *own_transforms])
    code |= file_digests(start.topology.settings) if start.topology else {}
    settings, stated = settings.model_copy(update=resolved), frozenset(dotted(document.values))
    pool, unseen = loaded.pool, loaded.unseen
    return Federation(
        settings, data, strategy, client, spec, transforms, plan, start, fleet, code, stated, pool, secret, unseen
    )


def _rows_and_model(
    settings: Settings, document: Document, spec: MethodSpec, load: Load, plugin: Plugin, encoder: Encoder | None
) -> tuple[Loaded, Plugin, Model]:
    """Where the scenario leaves `data.raw` open and the model fails on the tensors, it gets them in the other form."""
    other_raw: bool | None = None

    def attempt(settings: Settings) -> tuple[Loaded, Plugin, Model]:
        nonlocal other_raw
        loaded = load(settings, document, encoder, spec.as_written)
        data, other_raw = loaded.partition, loaded.other_raw
        pinned = with_default_head(plugin, None if document.has_format_1_defaults else data.defaults)
        task = build_task(data_plugins(settings.data, document).get("task"))
        arguments = data.preparation, settings.seed, settings.runtime, spec.cpu_reason, task, data.sample_rows()
        return loaded, pinned, build_model(pinned, *arguments)

    try:
        return attempt(settings)
    except (DoesNotFit, NotAsGiven) as error:
        other_raw = False if isinstance(error, NotAsGiven) and settings.data.raw is None else other_raw
        if other_raw is not None:
            with suppress(InputError):
                return attempt(
                    settings.model_copy(update={"data": settings.data.model_copy(update={"raw": other_raw})})
                )
        raise


def _check_own_data_code(settings: Settings, spec: MethodSpec) -> None:
    """The user's task, transform and collate function work on prepared rows, which have no cells."""
    if not spec.as_written:
        return
    for key in ("transform", "collate") if spec.as_written.prepared else ("task", "transform", "collate"):
        if isinstance(getattr(settings.data, key), Choice):
            problem = f"{spec.client_class} reads the table's cells itself, so your code would not be used"
            raise SettingError(f"data.{key}", f"{problem}. Remove it.")


def _digests(plugins: Iterable[Plugin]) -> dict[str, str]:
    return {path: digest for plugin in plugins for path, digest in plugin.digests().items()}


def set_up(strategy: Strategy, client: Client, spec: MethodSpec, start: Round, action: str) -> Round:
    """Gives the round 0 that the strategy has seen."""
    first = start.at(0, client.model.initial_weights() if spec.has_global_model else {})
    with blaming("strategy", action), keyed_globals(start.seed, "setup"):
        strategy.setup(first)
        strategy.equip(client, first)
    return first


def _check_validation(settings: Settings, loaded: Loaded, spec: MethodSpec) -> None:
    data, evaluate = loaded.data, settings.evaluate
    if data.test_site and not spec.is_one_model:
        raise SettingError("data.test_site", f"{spec.name} has no one model to test at a new site. Remove it.")
    if evaluate.subgroups and data.test == 0 and not data.fold_key:
        raise SettingError("evaluate.subgroups", "there are no test rows. Set data.test to a share, such as 0.2.")
    if evaluate.alone and not (spec.has_global_model or spec.personalised):
        raise SettingError("evaluate.alone", f"{spec.name} trains no model to compare with a site's own. Remove it.")
    if evaluate.alone and data.test == 0 and not data.fold:
        raise SettingError("evaluate.alone", "no site that trains has test rows. Set data.test, or data.fold.")
    if evaluate.alone and (count := len(loaded.partition.clients)) > MAX_SITES:
        problem = f"it trains a model for each client, and takes up to {MAX_SITES}, not {count:,}"
        raise SettingError("evaluate.alone", f"{problem}. Compare with the strategy local instead.")


def _check_transforms(transforms: list[Transform], strategy: Strategy, spec: MethodSpec, first: Round) -> None:
    if not transforms:
        return
    with blaming("strategy", "declaring its parts"):
        spec = replace(spec, expected=strategy.expects(first.at(1, first.weights)))
    for transform in transforms:
        with blaming("transforms", f"{type(transform).__name__}.check"):
            transform.check(spec)


def first_round(settings: Settings, clients: Sequence[str], model: Model) -> Round:
    """Round 0 of a resolved scenario, without weights."""
    start = Round(0, {}, clients, int(settings.clients_per_round), settings.seed, frozenset(model.buffers), model)
    start.dtype, start.planned = getattr(torch, settings.runtime.precision), settings.rounds
    start.floor = Floor(settings.min_count)
    start.has_secure_sum, start.privacy_level = settings.has_secure_sum, settings.privacy_level
    if settings.topology is not None:
        from fedsim.core.topology.schedule import Topology  # networkx is slow to import

        start.topology = Topology(settings.topology, clients, settings.seed)
    return start


def _check_trainable(model: Model, spec: MethodSpec, settings: Settings, usual_lr: float) -> None:
    if model.pretrained and model.pretrained.private and not spec.keeps_private:
        raise SettingError(
            "model.head", f"{spec.client_class} cannot keep a part of the model to itself. Use shared or frozen."
        )
    if model.grows and "work" not in spec.client_hooks:
        raise SettingError(
            "model", f"this model grows by appended rows, and {spec.name} trains by gradient steps. Remove it."
        )
    if model.grows and settings.train.lr != usual_lr:
        logger.warning(
            "train.lr has no effect under %s. Set the learning rate among the strategy's options.", spec.name
        )
    if settings.train.clip_norm and (spec.pools_sums or not model.parameters):
        raise SettingError("train.clip_norm", f"{spec.name} takes no gradient steps on a network. Remove it.")
    if "work" in spec.client_hooks or (spec.local_trainer and model.parameters):
        return
    if settings.data.normalize is False and model.preparation.features:
        raise SettingError("data.normalize", "a network needs its columns scaled and its gaps filled. Remove it.")
    if isinstance(model.task, Unlabelled) and "loss" not in spec.client_hooks:
        raise SettingError("data.task", "it is none, so there is nothing to learn. Remove it, and name a data.label.")
    if not model.parameters:
        raise SettingError("model", f"{settings.model.name} has nothing to train. Name a model, such as mlp.")
    if model.task.mixes_rows and 1 in (settings.train.batch_size, settings.train.micro_batch):
        key = "train.batch_size" if settings.train.batch_size == 1 else "train.micro_batch"
        raise SettingError(key, "the loss compares the rows of a batch, and learns nothing from one. Raise it.")
    if not isinstance(model.module, Estimator):
        return
    if spec.client_hooks & EACH_STEP_HOOKS:
        raise SettingError("model", f"an estimator cannot follow the loss of {spec.client_class}. Use linear or mlp.")
    usual = TrainSettings(epochs=settings.train.epochs, lr=usual_lr).model_dump()
    if unheard := [key for key, value in settings.train.model_dump().items() if value != usual[key]]:
        raise SettingError(
            f"train.{unheard[0]}", "an estimator takes only train.epochs. Set its own options in `model`."
        )


def _cohort_size(settings: Settings, clients: int) -> int:
    cohort = clients if settings.clients_per_round == "all" else settings.clients_per_round
    if isinstance(cohort, float):
        cohort = max(int(cohort * clients + 1e-9), 1)  # 0.29 x 100 is a little under 29
    if cohort > clients:
        fix = f"Lower it to {clients}, or raise partition.clients."
        fix += " Those of evaluate.unseen do not count." if settings.evaluate.unseen else ""
        raise SettingError("clients_per_round", f"it is {cohort}, but there are only {clients} clients. {fix}")
    if settings.quorum > cohort:
        fix = f"Lower it to {cohort}, or raise clients_per_round."
        raise SettingError("quorum", f"it is {settings.quorum}, but a round has only {cohort} clients. {fix}")
    return cohort


def leaves_rounds_open(document: Document, method: Method, stored: Identity | None) -> bool:
    """Whether neither the scenario nor its method said how long to train when the run began."""
    if stored:
        return stored.has_default_rounds
    is_stated = document.values.get("rounds") is not None or "rounds" in method.defaults()
    return not (is_stated or document.has_format_1_defaults)


def with_default_head(model: Plugin, defaults: TrainingDefaults | None) -> Plugin:
    """At a table's small rate, training would never undo the noise that a random last layer puts into predictions."""
    options = model.resolved.model_dump()
    if not defaults or not {"zero_head", "head_bias"} <= options.keys() or options["zero_head"] is not None:
        return model
    return model.pin({"zero_head": True, "head_bias": options["head_bias"] or defaults.head_bias})


def fixed_lr(preparation: Preprocessor) -> float:
    """The default where the rows give none: for arrays, for an estimator, and for a table of format 1."""
    is_table = bool(preparation.features) and all(feature.kind != "text" for feature in preparation.features)
    # At the usual rate a squared error can diverge.
    return 0.03 if is_table or preparation.task == "regression" else TrainSettings().lr

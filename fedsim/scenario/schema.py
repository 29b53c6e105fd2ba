"""The keys of a scenario. docs/scenario.md describes them."""

import math
from collections.abc import Collection
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from fedsim.common.errors import SettingError, brief, suggest
from fedsim.common.floor import DEFAULT_MIN_COUNT
from fedsim.scenario.block import Block as Block
from fedsim.scenario.devices import DeviceSettings
from fedsim.scenario.server import ServerSettings
from fedsim.scenario.transforms import AttackSettings, CompressionSettings, PrivacySettings

Count = Annotated[int, Field(ge=1, le=10**9)]
Share = Annotated[float, Field(ge=0, lt=1)]
Cores = Annotated[int, Field(ge=1, le=1024)]


class Choice(Block):
    """A name, and options that the code of that name checks."""

    model_config = ConfigDict(extra="allow")

    name: Any = None


def _as_name(value: Any) -> Any:
    """A column or a label may be called 2024."""
    return str(value) if type(value) in (int, float) else str(value).lower() if type(value) is bool else value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _as_blocks(value: Any) -> Any:
    if value is None:
        return None
    return [item if isinstance(item, dict | Choice) else {"name": item} for item in _as_list(value)]


def _share_or_source(value: Any) -> Any:
    if isinstance(value, int | float) and (isinstance(value, bool) or not 0 <= value < 1):
        raise ValueError("a share from 0 up to 1, such as 0.2, or a path")
    return float(value) if isinstance(value, int) else value


def _known_encoding(name: str) -> str:
    try:
        b"a".decode(name, "ignore")
    except LookupError:
        raise ValueError("an encoding that Python knows, such as cp1251 or shift_jis") from None
    return name


Name = Annotated[str, BeforeValidator(_as_name, json_schema_input_type=str | float | bool)]
Names = Annotated[list[Name], BeforeValidator(_as_list, json_schema_input_type=list[Name] | Name)]
Missing = Annotated[
    dict[Name, Names] | list[Name],
    BeforeValidator(
        lambda value: value if isinstance(value, dict) else _as_list(value),
        json_schema_input_type=dict[str, Names] | Names,
    ),
]
Augmentation = Literal["crop", "flip"]
Augmentations = Annotated[
    list[Augmentation],
    BeforeValidator(
        lambda value: ["crop", "flip"] * value if isinstance(value, bool) else _as_list(value),
        json_schema_input_type=list[Augmentation] | Augmentation | bool,
    ),
]

TaskName = Literal["classification", "regression", "multilabel", "segmentation", "next-character", "generation", "none"]
THE_CLIENTS_OWN = "<the clients' own data>"
"""The `data.source` of a scenario that names none."""
NO_DATA = "missing. Name the data, for example `data: {source: digits}`."


def _as_block(value: Any) -> Any:
    return value if isinstance(value, dict | Choice | None) else {"name": value}


def _as_task(value: Any) -> Any:
    if isinstance(value, str) and value in get_args(TaskName):
        return value
    if isinstance(value, str) and not value.startswith("<") and ":" not in value:
        raise SettingError(
            "data.task", f"there is no task {value!r}. {suggest(value, get_args(TaskName))} Your own is ./file.py:Name."
        )
    return _as_block(value)


OwnCode = Annotated[Choice | None, BeforeValidator(_as_block, json_schema_input_type=Any)]


class DataSettings(Block):
    source: Any = Field(
        description="A named set, a file, a folder, a pattern, a list of files, `./file.py:function`, or one of these "
        "for each site's name."
    )
    options: dict[str, Any] = Field(default={}, description="The arguments of a `source` that is a function.")
    label: Annotated[Name | None, BeforeValidator(lambda value: value, json_schema_input_type=Names | None)] = Field(
        default=None,
        description="The column to predict, or the key of a dict batch's target. Default: one called `label` or `y`.",
    )
    targets: Names = Field(default=[], description="Several columns to predict. A list under `label` means the same.")
    task: Annotated[TaskName | Choice | None, BeforeValidator(_as_task, json_schema_input_type=Any)] = Field(
        default=None,
        description="`classification`, `regression`, `multilabel`, `segmentation`, `next-character`, `generation`, or "
        "your own `fedsim.Task` as ./file.py:Name. `none` reads rows with no label, unscaled. "
        "Default: inferred from the label.",
    )
    transform: OwnCode = Field(default=None, description="Your function, applied to an example each time it is used.")
    collate: OwnCode = Field(default=None, description="Your function that makes a batch from a list of examples.")
    raw: bool | None = Field(
        default=None,
        description="Whether tensors reach the model with their own types, shapes and values. Default: those of a "
        "torch Dataset or for your own task do, and other arrays if the model runs only on those.",
    )
    test: Annotated[Any, AfterValidator(_share_or_source)] = Field(
        default=None, description="A share, or other data. Default: the source's own test split, else 0.2."
    )
    server: Annotated[Any, AfterValidator(_share_or_source)] = Field(
        default=None, description="A share of the training rows, or other data, that the server holds as `round.data`."
    )
    validation: Share = Field(
        default=0.0,
        description="The share of the rows left after `test` to hold out for validation. "
        "Default: 0.1 where such rows choose the model, unless the source has its own.",
    )
    validation_min_rows: Annotated[int, Field(ge=0)] = Field(
        default=0,
        description="A site holds out at least this many, or none if it has under three times as many. "
        "Default: `privacy.min_count` with the default share, so that a site may report its loss.",
    )
    group: Annotated[Literal[False] | Name | None, Field(union_mode="left_to_right")] = Field(
        default=None,
        description="A column whose rows stay in one split, or `false` for none. Default: one that repeats people.",
    )
    labels: dict[str, Name | list[Name] | None] = Field(
        default={},
        description="Renames or merges labels: `{old: new}` or `{new: [old, old]}`. `{old: null}` drops rows.",
    )
    classes: Names = Field(
        default=[], description="Every label, where one is too rare for any site to name. Default: those in the rows."
    )
    positive: Name | None = Field(
        default=None, description="The label of interest. Default, of two: the one named as an event, else the rarer."
    )
    text: Names = Field(default=[], description="Columns of free text.")
    messages: Name | None = Field(default=None, description="A column of dialogues, each a list of `{role, content}`.")
    categorical: Names = Field(default=[], description="Columns to read as categories even if they hold numbers.")
    codes: Names = Field(default=[], description="Columns of categories in which letter case, zeros and `NA` count.")
    numeric: Names = Field(default=[], description="Columns to read as amounts even if they look like ids or codes.")
    missing: Missing = Field(
        default=[], description="Values that mean missing: a list for every column, or `{column: list}`."
    )
    units: dict[Name, dict[str, Annotated[float, Field(gt=0)]]] = Field(
        default={}, description="`{column: {unit: factor}}` converts a column's numbers. `''` stands for no unit."
    )
    sites_differ: Annotated[bool | Names, Field(union_mode="left_to_right")] = Field(
        default=False, description="Columns in which sites truly differ in scale or values, or `true` for all."
    )
    drop: Names = Field(default=[], description="Columns to ignore.")
    keep: Names = Field(default=[], description="The only columns to read as inputs. Default: all.")
    columns: Names = Field(default=[], description="The names of the columns, for files with no header.")
    sheet: Name | None = Field(default=None, description="A workbook's sheet. Default: the one that has the label.")
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = Field(
        default=None, description="Default: UTF-8, UTF-16 or Windows-1252, as the file shows."
    )
    decimal: Literal[".", ","] | None = Field(default=None, description="The decimal mark, where `1,234` is ambiguous.")
    dates: Literal["day-first", "month-first", "year-first"] | None = Field(
        default=None, description="Where `01/02/2024` is ambiguous."
    )
    first_year: dict[Name, Annotated[int, Field(ge=1, le=9900)]] = Field(
        default={}, description="`{column: year}`: the earliest year that a two-digit year can stand for."
    )
    normalize: bool | None = Field(
        default=None,
        description="Standardise each channel of images or arrays. Default: colour images, and those of over 8 bits.",
    )
    augment: Augmentations = Field(default=[], description="Random changes to training images. `true` means both.")
    image_size: Count | None = Field(default=None, description="The side of the square to fit image files in.")
    text_features: Count = Field(default=4096, description="How many hashed inputs a text column becomes.")
    window: Annotated[int, Field(ge=1, le=10_000)] = Field(
        default=80, description="Characters in a row of a `next-character` task."
    )

    @model_validator(mode="before")
    @classmethod
    def _several_labels(cls, values: Any) -> Any:
        if not isinstance(values, dict) or not isinstance(listed := values.get("label") or values.get("targets"), list):
            return values
        return values | {"label": listed[0] if len(listed) == 1 else None, "targets": listed if listed[1:] else []}

    @property
    def is_the_clients_own(self) -> bool:
        return isinstance(self.source, str) and self.source == THE_CLIENTS_OWN

    @property
    def server_has_rows(self) -> bool:
        return bool(self.server) if isinstance(self.server, float | None) else True


class PartitionChoice(Choice):
    rotate: float = Field(
        default=0.0, description="Degrees that the last client's images are turned; the first's are not."
    )
    noise: Annotated[float, Field(ge=0)] = Field(
        default=0.0, description="The standard deviation of noise on the last client's inputs; the first's have none."
    )
    concepts: Count = Field(default=1, description="How many groups of clients there are that label differently.")

    def shifts(self) -> dict[str, Any]:
        return {"rotate": self.rotate, "noise": self.noise, "concepts": self.concepts}


_SCHEDULE_OPTIONS = {"exponential": {"gamma"}, "milestones": {"gamma", "milestones"}}
"""Every other schedule takes `horizon` and `floor`."""


class Schedule(Block):
    name: Literal["constant", "cosine", "linear", "step", "exponential", "milestones"] = Field(
        default="constant", description="How the rate falls."
    )
    horizon: Count | None = Field(
        default=None,
        description="The round in which it reaches its floor. Default: `rounds` when the run first starts.",
    )
    floor: Annotated[float, Field(gt=0, le=1)] = Field(default=0.01, description="The final rate, as a share of `lr`.")
    warmup: Annotated[int, Field(ge=0)] = Field(default=0, description="Rounds over which the rate first rises.")
    gamma: Annotated[float, Field(gt=0, le=1)] | None = Field(
        default=None, description="The factor after each round of `exponential`, or each milestone. Default there: 0.1."
    )
    milestones: list[Count] = Field(default=[], description="The rounds after which `milestones` lowers the rate.")

    def resolved(self, horizon: int, inherited: Collection[str]) -> "Schedule":
        """With its defaults, and without the options that were written for a name which has been replaced."""
        taken = {"name", "warmup", *_SCHEDULE_OPTIONS.get(self.name, ("horizon", "floor"))}
        for option in self.model_dump(exclude=taken, exclude_defaults=True):
            if (key := f"train.schedule.{option}") not in inherited:
                raise SettingError(key, f"the schedule {self.name} does not take it. Remove it, or name another.")
        if self.name == "exponential" and not self.gamma:
            raise SettingError("train.schedule.gamma", "missing. Give the factor for each round, such as 0.998.")
        if self.name == "milestones" and not self.milestones:
            raise SettingError("train.schedule.milestones", "missing. List the rounds, such as [50, 75].")
        defaults: dict[str, Any] = {} if self.name == "constant" else {"horizon": horizon, "gamma": 0.1}
        options = defaults | self.model_dump(exclude_defaults=True)
        return Schedule(**{option: value for option, value in options.items() if option in taken})

    def factor(self, round: int) -> float:
        if round <= self.warmup:
            return round / (self.warmup + 1)
        if self.gamma and self.name == "exponential":
            return self.gamma ** (round - self.warmup - 1)
        if self.gamma and self.name == "milestones":
            return self.gamma ** sum(round > milestone for milestone in self.milestones)
        if self.name == "constant" or self.horizon is None:
            return 1.0
        progress = min((round - self.warmup - 1) / max(self.horizon - self.warmup - 1, 1), 1)
        if self.name == "step":  # two equal drops, at a half and at three quarters
            return float(self.floor ** (((progress >= 0.5) + (progress >= 0.75)) / 2))
        height = 1 - progress if self.name == "linear" else (1 + math.cos(math.pi * progress)) / 2
        return self.floor + (1 - self.floor) * height


BATCHED_OPTIMIZERS = ("sgd", "adam", "adamw")
"""They have no options, and stay plain names in the settings."""


def as_optimizer(value: Any) -> Any:
    """The name of a batched optimiser, and otherwise a block."""
    block = value if isinstance(value, dict) else dict(value) if isinstance(value, Choice) else {"name": value}
    return block["name"] if len(block) == 1 and block.get("name") in BATCHED_OPTIMIZERS else block


class TrainSettings(Block):
    optimizer: Annotated[Choice | str, BeforeValidator(as_optimizer)] = Field(
        default="sgd", description="The clients' optimiser: a name, or any of torch's kind as `package.module:Name`."
    )
    keep_optimizer: bool = Field(
        default=False, description="Whether a client keeps the optimiser's state from round to round."
    )
    lr: Annotated[float, Field(ge=0)] = Field(
        default=0.1,
        description="The learning rate. Default: the optimiser's own, such as 0.001 for adam; "
        "for sgd, one that is stable for a table's columns, and 0.03 for any other regression.",
    )
    schedule: Schedule = Field(default=Schedule(), description="The learning rate over the rounds.")
    batch_size: Count | Literal["full"] = Field(default=10, description="Rows in a step.")
    micro_batch: Count | None = Field(
        default=None, description="Rows in memory at once. A step accumulates the gradients of such parts."
    )
    epochs: Annotated[int, Field(ge=1, le=100_000)] = Field(
        default=1, description="Passes over a client's rows in a round."
    )
    steps: Annotated[int, Field(ge=1, le=10**6)] | None = Field(
        default=None, description="Steps a round, in place of epochs."
    )
    momentum: Share = Field(default=0.0, description="For sgd only.")
    nesterov: bool = Field(default=False, description="Whether the momentum is Nesterov's, as in `torch.optim.SGD`.")
    weight_decay: Annotated[float, Field(ge=0)] = Field(default=0.0, description="Default for adamw: 0.01.")
    clip_norm: Annotated[float, Field(gt=0)] | None = Field(
        default=None, description="The longest gradient of a step, with a method's penalty and before weight decay."
    )
    label_smoothing: Share = Field(
        default=0.0, description="The share of a label that the training loss spreads over all the classes."
    )
    class_weights: Literal["balanced"] | dict[str, Annotated[float, Field(gt=0)]] | None = Field(
        default=None, description="`balanced`, or a weight for each label that should not have 1."
    )

    _plugin: Any = None

    @model_validator(mode="after")
    def _fit_the_optimizer(self) -> Self:
        name = self.optimizer if isinstance(self.optimizer, str) else self.optimizer.name or "sgd"
        if name != "sgd" and self.momentum:
            own = "" if name in BATCHED_OPTIMIZERS else " Its own options go under train.optimizer."
            raise SettingError("train.momentum", f"only sgd takes it. Remove it to use {name}.{own}")
        if self.nesterov and not self.momentum:
            raise SettingError("train.nesterov", "it needs sgd with momentum. Set train.momentum, or remove it.")
        if self.steps and self.epochs != 1:
            raise SettingError("train.steps", f"it replaces train.epochs, which is {self.epochs}. Keep one of them.")
        if name in ("adam", "adamw") and "lr" not in self.model_fields_set:
            self.lr = 1e-3
        if name == "adamw" and "weight_decay" not in self.model_fields_set:
            self.weight_decay = 0.01
        return self

    @property
    def is_plain_sgd(self) -> bool:
        """Whether a step is just `weights -= lr * gradient`."""
        return self.optimizer == "sgd" and not (self.momentum or self.weight_decay or self.clip_norm)

    def gradient_weight(self, steps: int) -> float:
        """The sum of the weights with which gradients enter so many steps of sgd, if its momentum starts at zero.

        It is FedNova's ||a||_1. The distance moved, over this and the rate, is a weighted mean of the gradients.
        """
        momentum = self.momentum
        weight = (steps - momentum * (1 - momentum**steps) / (1 - momentum)) / (1 - momentum)
        return steps + momentum * weight if self.nesterov else weight

    def with_steps(self, steps: int | None) -> Self:
        """With `steps`, if given, in place of its own epochs or steps."""
        return self.model_copy(update={"steps": steps}) if steps else self

    def batch_rows(self, rows: int) -> int:
        """The size of a full batch for a client of this many rows."""
        return rows if self.batch_size == "full" else min(self.batch_size, rows)

    def lr_in(self, round: int) -> float:
        return self.lr * self.schedule.factor(round)


class TopologySettings(Block):
    name: str | None = Field(
        default=None, description="`ring`, `torus`, `star`, `complete`, `random`, or a file of edges. Default: `ring`."
    )
    edges: str | list[list[Name]] | None = Field(
        default=None, description="Your own graph: a table with the columns `source` and `target`, or pairs of clients."
    )
    p: Annotated[float, Field(gt=0, le=1)] | None = Field(
        default=None, description="The chance of each edge of `random`. Default: 2 ln(N) / N for N clients."
    )
    redraw: Count | None = Field(
        default=None, description="Rounds after which `random` is drawn anew, or the clients change places in a shape."
    )
    link_loss: Share = Field(default=0.0, description="The chance that an edge is down in a round.")


class EvaluateSettings(Block):
    every: Annotated[int, Field(ge=0)] = Field(
        default=1, description="Rounds between evaluations; 0 for only at the end."
    )
    patience: Count | None = Field(
        default=None,
        description="Stop after this many evaluations without a lower validation loss. "
        "Default: 10 where `rounds` is left out and the method cannot go back to its best model.",
    )
    keep: Literal["best", "last"] | None = Field(
        default=None,
        description="The round whose model the run ends with. "
        "Default: the `best` by validation loss under `patience` or where `rounds` is left out, else the `last`.",
    )
    unseen: Share = Field(
        default=0.0, description="The share of the clients that never train. They give `unseen_accuracy` and the like."
    )
    divergence: Literal["fail", "record"] | None = Field(
        default=None,
        description="Whether a run that diverges fails, or ends with the metric `diverged_round`. "
        "Default: `record` under an `attack` and in a comparison's grid, else `fail`.",
    )

    @property
    def watches_validation(self) -> bool:
        return self.keep == "best" or self.patience is not None

    @property
    def watching_key(self) -> str:
        """The key that an error about watching the validation loss names."""
        return "evaluate.patience" if self.patience else "evaluate.keep"


class RuntimeSettings(Block):
    name: Literal["local", "flower", "ray", "deployment"] = Field(
        default="local",
        description="`flower` passes every message through a ServerApp and a ClientApp. "
        "`ray` gives the chunks to worker processes. `deployment` rehearses `fedsim deploy` on loopback.",
    )
    address: str | None = Field(
        default=None, description="The Ray cluster to join, as `HOST:PORT` or `auto`. Default: a Ray of its own."
    )
    workers: Cores | Literal["auto"] = Field(
        default="auto", description="Chunks that train side by side. It never changes the result."
    )
    threads: Cores | Literal["auto"] = Field(
        default="auto", description="Torch's threads for each worker. It can change the last digits."
    )
    chunk: Count | Literal["auto"] = Field(
        default="auto", description="The most clients that train as one batch. It can change the last digits."
    )
    device: Literal["auto", "cpu", "cuda", "mps"] = Field(
        default="auto", description="Where networks train and are scored. `auto` takes CUDA or MPS where present."
    )
    autocast: Literal["bfloat16"] | None = Field(
        default=None, description="Do a network's products in this type. Weights and sums keep `precision`."
    )
    precision: Literal["float32", "float64"] = Field(default="float32", description="Of the data and the weights.")
    vectorize: bool = Field(default=True, description="`false` trains one client at a time.")
    state_memory_mb: Annotated[float, Field(ge=0)] = Field(
        default=500.0, description="The clients' states beyond this go to disk."
    )
    update_memory_mb: Annotated[float, Field(ge=0)] = Field(
        default=250.0, description="A round's updates go to disk beyond this, where a strategy reads each of them."
    )
    timeout: Annotated[float, Field(gt=0)] = Field(
        default=3600.0, description="The seconds for which a deployment waits for a site's reply, and Ray for a worker."
    )


class CompareSettings(Block):
    arms: dict[str, Any] = Field(
        default={},
        description="By name, the settings that an arm changes, and under `grid` its own grid. "
        "The first arm is the one that the others are measured against.",
    )
    seeds: list[Annotated[int, Field(ge=0)]] = Field(default=[0, 1, 2], description="Every arm runs once for each.")
    grid: dict[str, Any] = Field(
        default={}, description="Dotted keys, each with the list of values that every arm tries."
    )
    metric: str | None = Field(
        default=None,
        description="The metric that the table compares. Default: the task's main one, such as `accuracy`.",
    )
    better: Literal["auto", "higher", "lower"] = Field(
        default="auto", description="Which way the metric improves. `auto` is `lower` for losses and errors."
    )
    target: float | None = Field(
        default=None,
        description="The value that rounds and bytes are counted to. Default: 5% short of the first arm's.",
    )
    workers: Cores | Literal["auto"] = Field(
        default="auto", description="How many runs go side by side, each in a process."
    )


class Settings(Block):
    seed: Annotated[int, Field(ge=0)] = Field(
        default=0, description="Random draws follow from it. Privacy noise does so only in a simulation that states it."
    )
    rounds: Count = Field(default=100, description="`--resume` may change it, and the memory budgets.")
    clients_per_round: Count | Annotated[float, Field(gt=0, le=1)] | Literal["all"] = Field(
        default="all", description="The size of the cohort, or a fraction of the clients: `1` is one, and `1.0` is all."
    )
    quorum: Count = Field(default=1, description="A round with fewer good replies ends the run.")
    data: DataSettings = Field(description="The rows, and how to read them.")
    partition: PartitionChoice = Field(
        default=PartitionChoice(), description="How rows are dealt to clients. Default: `iid`."
    )
    model: Choice = Field(default=Choice(), description="The network. Default: `mlp`, or `lstm` for `next-character`.")
    train: TrainSettings = Field(default=TrainSettings(), description="What a client does in a round.")
    strategy: Choice = Field(default=Choice(), description="The server half of the method. Default: `fedavg`.")
    client: Choice = Field(
        default=Choice(), description="The client half of the method. Default: the one that the strategy names."
    )
    server: ServerSettings | None = Field(default=None, description="An optimiser at the server, for any strategy.")
    selection: Choice | None = Field(default=None, description="How a round's clients are chosen. Default: `uniform`.")
    devices: DeviceSettings | None = Field(default=None, description="The clients' speeds, links and absences.")
    topology: TopologySettings | None = Field(
        default=None, description="Who talks to whom, for a strategy with no server model."
    )
    privacy: PrivacySettings | None = Field(
        default=None, description="The disclosure floor, differential privacy and the secure sum."
    )
    attack: AttackSettings | None = Field(default=None, description="Simulated bad clients, to test a defence.")
    compression: CompressionSettings | None = Field(default=None, description="A shorter encoding of the updates.")
    transforms: Annotated[list[Choice] | None, BeforeValidator(_as_blocks, json_schema_input_type=Any)] = Field(
        default=None, description="Your own `fedsim.Transform`s, each as ./file.py:Name or as a block with its options."
    )
    evaluate: EvaluateSettings = Field(default=EvaluateSettings(), description="When the model is measured.")
    runtime: RuntimeSettings = Field(default=RuntimeSettings(), description="Where and how the clients' work is done.")
    compare: CompareSettings = Field(
        default=CompareSettings(),
        exclude=True,
        description="What `fedsim compare` varies. `fedsim run` leaves it aside.",
    )

    @property
    def privacy_level(self) -> str | None:
        """None without differential privacy."""
        return self.privacy.level if self.privacy else None

    @property
    def has_secure_sum(self) -> bool:
        return bool(self.privacy and self.privacy.secure_sum)

    @property
    def min_count(self) -> int:
        return self.privacy.min_count if self.privacy else DEFAULT_MIN_COUNT

    @model_validator(mode="before")
    @classmethod
    def _client_may_have_the_data(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("data") is None and values.get("client"):
            return values | {"data": {"source": THE_CLIENTS_OWN, "task": "none"}}
        return values

    @model_validator(mode="after")
    def _can_stop_early(self) -> Self:
        if self.evaluate.watches_validation and not self.evaluate.every:
            raise SettingError(
                self.evaluate.watching_key, "it needs evaluations during the run. Set evaluate.every above 0."
            )
        return self


def validate(values: dict[str, Any]) -> Settings:
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        # A mistyped key often causes the other errors, so it comes first.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        key, block = _descend(first["loc"])
        if first["type"] == "extra_forbidden":
            raise SettingError(key, f"unknown key. {_key_hint(str(first['loc'][-1]), block)}") from None
        if first["type"] == "missing":
            raise SettingError(key, NO_DATA) from None
        wanted = [problem for problem in error.errors() if _descend(problem["loc"])[0] == key]
        raise SettingError(key, explain(wanted)) from None


def explain(problems: list[Any]) -> str:
    """One sentence for pydantic's complaints about one value, which are several when it may take several forms."""
    forms = [
        "a block of `key: value` pairs" if problem["type"] == "model_type" else problem["msg"] for problem in problems
    ]
    for wordy, plain in {
        "Input should be ": "",
        "Value error, ": "",
        "a valid integer": "a whole number",
        "a valid number": "a number",
        "a valid boolean": "true or false",
        "a valid string": "text",
        "a valid array": "a list, such as [1, 2]",
    }.items():
        forms = [form.replace(wordy, plain) for form in forms]
    return f"it is {brief(problems[0]['input'])}. Make it {' or '.join(dict.fromkeys(forms))}."


def _descend(location: tuple[int | str, ...]) -> tuple[str, type[Block]]:
    """The dotted key of an error, without pydantic's labels for a union's members, and the block that holds it."""
    block: type[Block] = Settings
    for depth, word in enumerate(location, start=1):
        inner = _inner_block(block, str(word))
        if inner is None or depth == len(location):
            return ".".join(map(str, location[:depth])), block
        block = inner
    return "", block


def _inner_block(block: type[Block], key: str) -> type[Block] | None:
    annotation = block.model_fields[key].annotation if key in block.model_fields else None
    forms = (annotation, *get_args(annotation))  # a block may be optional
    return next((form for form in forms if isinstance(form, type) and issubclass(form, Block)), None)


def _key_hint(word: str, block: type[Block]) -> str:
    if word in Settings.model_fields:
        return "It belongs at the top level, without indentation."
    for key in Settings.model_fields:
        inner = _inner_block(Settings, key)
        if inner not in (None, Choice) and inner and word in inner.model_fields:
            return f"Did you mean '{key}.{word}'?"
    return suggest(word, block.model_fields)

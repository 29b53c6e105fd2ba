"""The keys of a scenario. docs/scenario.md describes them."""

import re
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from fedsim.common.errors import SettingError, brief, suggest
from fedsim.common.floor import DEFAULT_MIN_COUNT
from fedsim.scenario.block import Block, Choice, Count, Name, Share, as_block, as_list
from fedsim.scenario.compare import FINAL, RoundRule, SearchSettings, TableSettings
from fedsim.scenario.data import MOST_FOLDS, NO_DATA, THE_CLIENTS_OWN, DataSettings
from fedsim.scenario.devices import DeviceSettings
from fedsim.scenario.server import ServerSettings
from fedsim.scenario.train import TrainSettings
from fedsim.scenario.transforms import AttackSettings, CompressionSettings, PrivacySettings

Cores = Annotated[int, Field(ge=1, le=1024)]


def _as_blocks(value: Any) -> Any:
    if value is None:
        return None
    return list(map(as_block, as_list(value)))


class PartitionChoice(Choice):
    rotate: float = Field(
        default=0.0, description="Rotates each client's images, from 0 degrees at the first to this at the last."
    )
    noise: Annotated[float, Field(ge=0)] = Field(
        default=0.0,
        description="Adds noise to inputs, with a standard deviation from 0 at the first client to this at the last.",
    )
    concepts: Count = Field(default=1, description="The number of groups of clients that label differently.")

    def shifts(self) -> dict[str, Any]:
        return {"rotate": self.rotate, "noise": self.noise, "concepts": self.concepts}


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
        default=None, description="Rounds after which `random` is drawn again, or a fixed shape's clients are shuffled."
    )
    link_loss: Share = Field(default=0.0, description="The chance that an edge is down in a round.")


def _as_subgroups(value: Any) -> Any:
    listed = [
        {column: as_list([] if cuts is None else cuts) for column, cuts in each.items()}
        if isinstance(each, dict)
        else each
        for each in as_list(value)
    ]
    points = (cut for each in listed if isinstance(each, dict) for cuts in each.values() for cut in cuts)
    if any(type(cut) not in (int, float) for cut in points):
        raise ValueError("columns, with numbers for any cut points, such as [sex, {age: [40, 65]}]")
    return listed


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
    subgroups: Annotated[
        list[Name | dict[Name, list[float]]],
        BeforeValidator(
            _as_subgroups, json_schema_input_type=list[Name | dict[str, list[float]]] | Name | dict[str, Any]
        ),
    ] = Field(
        default=[],
        description="Columns to break the final metrics down by. `{age: [40, 65]}` cuts a numeric column into ranges.",
    )
    alone: bool = Field(
        default=False, description="Each site also trains alone, and compares the two models on its own test rows."
    )
    divergence: Literal["fail", "record"] | None = Field(
        default=None,
        description="Whether a run that diverges fails, or ends with the metric `diverged_round`. "
        "Default: `record` under an `attack` and in a comparison's grid, else `fail`.",
    )

    @property
    def cut_points(self) -> dict[str, list[float]]:
        """By each column of `subgroups`. One of categories has none."""
        listed = ({each: list[float]()} if isinstance(each, str) else each for each in self.subgroups)
        return {column: sorted(set(cuts)) for each in listed for column, cuts in each.items()}

    @property
    def watches_validation(self) -> bool:
        return self.keep == "best" or self.patience is not None

    @property
    def watching_key(self) -> str:
        """The key that an error about watching the validation loss names."""
        return "evaluate.patience" if self.patience else "evaluate.keep"


_NUMBERED = "cuda:(0|[1-9][0-9]*)"
_OneGpu = Annotated[str, Field(pattern=f"^{_NUMBERED}$")]


def _as_device(name: Any) -> Any:
    if not (isinstance(name, str) and re.fullmatch(f"auto|cpu|mps|cuda|{_NUMBERED}", name)):
        raise SettingError("runtime.device", f"{brief(name)} is no device. Use auto, cpu, mps, cuda or cuda:0.")
    return name


class RuntimeSettings(Block):
    name: Literal["local", "flower", "ray", "deployment"] = Field(
        default="local",
        description="`flower` passes every message through a ServerApp and a ClientApp. "
        "`ray` gives the chunks to worker processes. `deployment` rehearses `fedsim deploy` on loopback.",
    )
    address: str | None = Field(
        default=None, description="The Ray cluster to join, as `HOST:PORT` or `auto`. Default: a private local Ray."
    )
    workers: Cores | Literal["auto"] = Field(
        default="auto", description="How many chunks train in parallel. It never changes the result."
    )
    threads: Cores | Literal["auto"] = Field(
        default="auto", description="Torch's threads for each worker. It can change the last digits."
    )
    chunk: Count | Literal["auto"] = Field(
        default="auto", description="The most clients that train as one batch. It can change the last digits."
    )
    device: Annotated[Literal["auto", "cpu", "cuda", "mps"] | _OneGpu, BeforeValidator(_as_device)] = Field(
        default="auto",
        description="Where networks train and are evaluated: `cpu`, `mps`, `cuda`, or `cuda:N` for one GPU of several. "
        "`auto` takes CUDA or MPS where present, and gives each GPU a worker.",
    )
    autocast: Literal["bfloat16"] | None = Field(
        default=None, description="Compute matrix products in this type. Weights and sums keep `precision`."
    )
    precision: Literal["float32", "float64"] = Field(default="float32", description="The dtype of data and weights.")
    vectorize: bool = Field(default=True, description="`false` trains one client at a time.")
    state_memory_mb: Annotated[float, Field(ge=0)] = Field(
        default=500.0, description="Client state beyond this many megabytes moves to disk."
    )
    update_memory_mb: Annotated[float, Field(ge=0)] = Field(
        default=250.0, description="Updates that a strategy reads one by one move to disk beyond this many megabytes."
    )
    timeout: Annotated[float, Field(gt=0)] = Field(
        default=3600.0, description="The seconds for which a deployment waits for a site's reply, and Ray for a worker."
    )


class CompareSettings(Block):
    arms: dict[str, Any] = Field(
        default={},
        description="By name, the settings that an arm changes, and under `grid` or `search` what it alone "
        "tunes. The first arm is the one that the others are measured against.",
    )
    seeds: list[Annotated[int, Field(ge=0)]] = Field(
        default=[0, 1, 2], description="Every arm runs once for each seed. With `folds`, the default is one seed."
    )
    folds: Annotated[int, Field(ge=2, le=MOST_FOLDS)] | Literal["site"] | None = Field(
        default=None, description="Cross-validation: a number of folds within each site, or `site` to leave each out."
    )
    grid: dict[str, Any] = Field(
        default={}, description="Dotted keys, each with the list of values that every arm tries."
    )
    search: SearchSettings = Field(default=SearchSettings(), description="Tuning by Optuna, in place of a grid.")
    metric: str | None = Field(
        default=None,
        description="The metric that the table compares. Default: the task's main one, such as `accuracy`.",
    )
    better: Literal["auto", "higher", "lower"] = Field(
        default="auto", description="Which way the metric improves. `auto` is `lower` for losses and errors."
    )
    round: RoundRule = Field(
        default=FINAL,
        description="When the metric is taken: of the `final` model, at the `last` round, at the `best` round on "
        "validation rows, or as the mean over the last K rounds, such as `last-10`.",
    )
    table: TableSettings = Field(default=TableSettings(), description="How `table.tex` is printed.")
    target: float | None = Field(
        default=None,
        description="The value that rounds and bytes are counted to. Default: 5% short of the first arm's.",
    )
    workers: Cores | Literal["auto"] = Field(
        default="auto", description="How many runs go in parallel, each in a process."
    )


class Settings(Block):
    seed: Annotated[int, Field(ge=0)] = Field(
        default=0, description="Seeds every random draw. Privacy noise follows it only in a simulation that states it."
    )
    rounds: Count = Field(default=100, description="The number of rounds. Raise it with `--resume` to extend a run.")
    clients_per_round: Count | Annotated[float, Field(gt=0, le=1)] | Literal["all"] = Field(
        default="all", description="The size of the cohort, or a fraction of the clients: `1` is one, and `1.0` is all."
    )
    quorum: Count = Field(
        default=1, description="The fewest accepted replies that a round needs. With fewer, the run fails."
    )
    data: DataSettings = Field(description="The rows, and how to read them.")
    partition: PartitionChoice = Field(
        default=PartitionChoice(), description="How the rows are divided among the clients. Default: `iid`."
    )
    model: Choice = Field(default=Choice(), description="The network. Default: `mlp`, or `lstm` for `next-character`.")
    train: TrainSettings = Field(default=TrainSettings(), description="What a client does in a round.")
    strategy: Choice = Field(default=Choice(), description="The server half of the method. Default: `fedavg`.")
    client: Choice = Field(
        default=Choice(), description="The client half of the method. Default: the one that the strategy names."
    )
    server: ServerSettings | None = Field(default=None, description="An optimiser at the server, for any strategy.")
    selection: Choice | None = Field(default=None, description="How a round's clients are chosen. Default: `uniform`.")
    devices: DeviceSettings | None = Field(default=None, description="Simulated speeds, bandwidths and dropouts.")
    topology: TopologySettings | None = Field(
        default=None, description="Who talks to whom, for a strategy with no server model."
    )
    privacy: PrivacySettings | None = Field(
        default=None, description="The disclosure floor, differential privacy and secure aggregation."
    )
    attack: AttackSettings | None = Field(default=None, description="Simulated bad clients, to test a defence.")
    compression: CompressionSettings | None = Field(default=None, description="Lossy compression of the updates.")
    transforms: Annotated[list[Choice] | None, BeforeValidator(_as_blocks, json_schema_input_type=Any)] = Field(
        default=None, description="Your own `fedsim.Transform`s, each as ./file.py:Name or as a block with its options."
    )
    evaluate: EvaluateSettings = Field(default=EvaluateSettings(), description="When and how the model is evaluated.")
    runtime: RuntimeSettings = Field(default=RuntimeSettings(), description="Where and how the clients' work is done.")
    compare: CompareSettings = Field(
        default=CompareSettings(),
        exclude=True,
        description="What `fedsim compare` varies. `fedsim run` ignores it.",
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

"""The `data` block of a scenario."""

import re
from itertools import pairwise
from math import inf
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from fedsim.common.errors import SettingError, suggest
from fedsim.scenario.block import Block, Choice, Count, Name, Names, Share, as_block, as_list


def _share_or_source(value: Any) -> Any:
    if isinstance(value, int | float) and (isinstance(value, bool) or not 0 <= value < 1):
        raise ValueError("a share from 0 up to 1, such as 0.2, or a path")
    return float(value) if isinstance(value, int) else value


def _count_or_ends(value: Any) -> Any:
    ends = value if isinstance(value, list) else [value]
    is_rising = all(type(end) in (int, float) for end in ends) and all(a < b < inf for a, b in pairwise([0, *ends]))
    if not is_rising or not (0 < len(value) <= 1000 if ends is value else type(value) is int and value <= 1000):
        raise ValueError("a whole number up to 1000, or a list of rising times above 0, such as [365, 730]")
    return value


MOST_FOLDS = 1000


def _as_fold(value: Any) -> Any:
    match = re.fullmatch(r"([0-9]{1,4})/([0-9]{1,4})", str(value))
    if value is not None and not (match and 1 <= int(match[1]) <= int(match[2]) and 2 <= int(match[2]) <= MOST_FOLDS):
        raise ValueError(f"I/K, such as 2/5 for the second of five folds, where K is from 2 to {MOST_FOLDS:,}")
    return value


def _known_encoding(name: str) -> str:
    try:
        b"a".decode(name, "ignore")
    except LookupError:
        raise ValueError("an encoding that Python knows, such as cp1251 or shift_jis") from None
    return name


Missing = Annotated[
    dict[Name, Names] | list[Name],
    BeforeValidator(
        lambda value: value if isinstance(value, dict) else as_list(value),
        json_schema_input_type=dict[str, Names] | Names,
    ),
]

Augmentation = Literal["crop", "flip"]

Augmentations = Annotated[
    list[Augmentation],
    BeforeValidator(
        lambda value: ["crop", "flip"] * value if isinstance(value, bool) else as_list(value),
        json_schema_input_type=list[Augmentation] | Augmentation | bool,
    ),
]

TaskName = Literal[
    "classification", "regression", "multilabel", "segmentation", "survival", "next-character", "generation", "none"
]

THE_CLIENTS_OWN = "<the clients' own data>"
"""The `data.source` of a scenario that names none."""

NO_DATA = "missing. Name the data, for example `data: {source: digits}`."


def _as_task(value: Any) -> Any:
    if isinstance(value, str) and value in get_args(TaskName):
        return value
    if isinstance(value, str) and not value.startswith("<") and ":" not in value:
        raise SettingError(
            "data.task", f"there is no task {value!r}. {suggest(value, get_args(TaskName))} Your own is ./file.py:Name."
        )
    return as_block(value)


OwnCode = Annotated[Choice | None, BeforeValidator(as_block, json_schema_input_type=Any)]
_TaskAsWritten = TaskName | str | dict[str, Any] | None


class DataSettings(Block):
    source: Any = Field(
        description="A named set, a file, a folder, a pattern, a list of files, `hf://owner/name`, "
        "`./file.py:function`, or one of these for each site's name."
    )
    options: dict[str, Any] = Field(default={}, description="The arguments of a `source` that is a function.")
    label: Annotated[Name | None, BeforeValidator(lambda value: value, json_schema_input_type=Names | None)] = Field(
        default=None,
        description="The column to predict, or the key of a dict batch's target. Default: one called `label` or `y`.",
    )
    targets: Names = Field(default=[], description="Several columns to predict. A list under `label` means the same.")
    time: Name | None = Field(
        default=None, description="The column of follow-up times. The task is then survival, and `label` is the event."
    )
    intervals: Annotated[int | list[float], BeforeValidator(_count_or_ends)] | None = Field(
        default=None,
        description="For survival by a discrete-time loss: how many intervals of time, or a list of their ends. "
        "Default: the Cox loss, and 5 intervals under DP-SGD.",
    )
    task: Annotated[TaskName | Choice | None, BeforeValidator(_as_task, json_schema_input_type=_TaskAsWritten)] = Field(
        default=None,
        description="A built-in task, or your own `fedsim.Task` as ./file.py:Name. `none` reads rows with no label, "
        "unscaled. Default: inferred from the label.",
    )
    transform: OwnCode = Field(default=None, description="Your function, applied to an example each time it is used.")
    collate: OwnCode = Field(default=None, description="Your function that makes a batch from a list of examples.")
    raw: bool | None = Field(
        default=None,
        description="Whether tensors reach the model with their own types, shapes and values. Default: those of a "
        "torch Dataset or for your own task do, and other arrays if the model runs only on those.",
    )
    test: Annotated[Any, AfterValidator(_share_or_source)] = Field(
        default=None,
        description="The test rows: a share, or other data. Default: the source's test split, else 0.2.",
    )
    fold: Annotated[str | None, BeforeValidator(_as_fold)] = Field(
        default=None, description="`2/5` tests on the second of five folds of each site's rows, in place of `test`."
    )
    test_site: Name | None = Field(
        default=None, description="A site that never trains. All its rows are the test rows, in place of `test`."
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
        description="The fewest validation rows at a site. A site with under three times as many holds out none. "
        "Default: `privacy.min_count` with the default share, so that a site may report its loss.",
    )
    group: Annotated[Literal[False] | Name | None, Field(union_mode="left_to_right")] = Field(
        default=None,
        description="A column, such as a patient's id, whose rows stay in one split, or `false` for none. "
        "Default: a column of ids that repeat.",
    )
    labels: dict[str, Name | list[Name] | None] = Field(
        default={},
        description="Renames or merges labels: `{old: new}` or `{new: [old, old]}`. `{old: null}` drops rows.",
    )
    classes: Names = Field(
        default=[],
        description="All the labels. Needed if one is too rare for any site to name. Default: those in the rows.",
    )
    max_classes: Annotated[int, Field(ge=2)] | None = Field(
        default=None, description="A numeric label with more values is a regression target. Default: inferred."
    )
    positive: Name | None = Field(
        default=None,
        description="The positive label. Default for two labels: the one named as an event, else the rarer.",
    )
    text: Names = Field(default=[], description="Columns of free text.")
    messages: Name | None = Field(default=None, description="A column of dialogues, each a list of `{role, content}`.")
    categorical: Names = Field(default=[], description="Columns to read as categories even if they hold numbers.")
    codes: Names = Field(default=[], description="Columns of categories in which letter case, zeros and `NA` count.")
    numeric: Names = Field(default=[], description="Columns to read as numbers even if they look like ids or codes.")
    missing: Missing = Field(
        default=[], description="Values that mean missing: a list for every column, or `{column: list}`."
    )
    units: dict[Name, dict[str, Annotated[float, Field(gt=0)]]] = Field(
        default={}, description="`{column: {unit: factor}}` converts a column's numbers. `''` stands for no unit."
    )
    mappings: dict[Name, Any] = Field(
        default={},
        description="For each site whose file has other names, units or codes, `{columns: {glucose: {from: GLU, "
        "scale: 18, offset: 0}}, values: {sex: {M: male}}}`, or the path of a file that holds that.",
    )
    sites_differ: Annotated[bool | Names, Field(union_mode="left_to_right")] = Field(
        default=False, description="Columns in which sites truly differ in scale or values, or `true` for all."
    )
    drop: Names = Field(default=[], description="Columns to ignore.")
    keep: Names = Field(default=[], description="The only columns to read as inputs. Default: all.")
    columns: Names = Field(default=[], description="The names of the columns, for files with no header.")
    sheet: Name | None = Field(default=None, description="A workbook's sheet. Default: the one that has the label.")
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = Field(
        default=None, description="The text encoding. Default: UTF-8, UTF-16 or Windows-1252, as the file shows."
    )
    decimal: Literal[".", ","] | None = Field(default=None, description="The decimal mark, where `1,234` is ambiguous.")
    dates: Literal["day-first", "month-first", "year-first"] | None = Field(
        default=None, description="The order of a date's parts, where `01/02/2024` is ambiguous."
    )
    first_year: dict[Name, Annotated[int, Field(ge=1, le=9900)]] = Field(
        default={}, description="`{column: year}`: the earliest year that a two-digit year can stand for."
    )
    normalize: bool | None = Field(
        default=None,
        description="Standardise each channel of images or arrays. Default: colour images, and those of over 8 bits. "
        "`false` gives a method a table's columns as they are written, with NaN for a missing value.",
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

    @model_validator(mode="after")
    def _one_kind_of_fold(self) -> Self:
        if self.fold and self.test_site:
            raise SettingError("data.fold", "it and data.test_site each choose the test rows. Remove one.")
        return self

    @property
    def fold_key(self) -> str | None:
        """The setting that chooses the test rows in place of `test`, if one does."""
        return "data.fold" if self.fold else "data.test_site" if self.test_site else None

    @property
    def is_the_clients_own(self) -> bool:
        return isinstance(self.source, str) and self.source == THE_CLIENTS_OWN

    @property
    def server_has_rows(self) -> bool:
        return bool(self.server) if isinstance(self.server, float | None) else True

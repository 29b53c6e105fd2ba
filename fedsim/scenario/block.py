"""The base of every block of a scenario, and the types that several blocks share."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator


class Block(BaseModel):
    """The base class for an option that is itself a block of keys. It is a strict pydantic model.

    An unknown key is an error, and a key with no value has its default.
    """

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_default(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {key: value for key, value in values.items() if value is not None or key not in cls.model_fields}


Count = Annotated[int, Field(ge=1, le=10**9)]
"""The type of an option that is a whole number of at least 1."""

Share = Annotated[float, Field(ge=0, lt=1)]
"""The type of an option that is at least 0 and below 1."""


class Choice(Block):
    """A block with a `name` and any options, which the code of that name checks."""

    model_config = ConfigDict(extra="allow")

    name: Any = None


def _as_name(value: Any) -> Any:
    """A column or a label may be called 2024."""
    return str(value) if type(value) in (int, float) else str(value).lower() if type(value) is bool else value


def as_block(value: Any) -> Any:
    return value if isinstance(value, dict | Choice) else {"name": value}


def as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


Name = Annotated[str, BeforeValidator(_as_name, json_schema_input_type=str | float | bool)]
"""The type of an option that names a column or a label. A number such as 2024 is read as text."""

Names = Annotated[list[Name], BeforeValidator(as_list, json_schema_input_type=list[Name] | Name)]
"""The type of an option that is a list of names. A single name is read as a list of one."""

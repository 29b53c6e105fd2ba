"""Data sets on the Hugging Face hub, written as hf://owner/name, hf://owner/name/configuration or either @revision."""

import re
from typing import NamedTuple

from fedsim.common.errors import InputError, SettingError, import_optional
from fedsim.data.readers.objects import read_object
from fedsim.data.readers.splits import TRAIN
from fedsim.data.sheet import Reading, Source

PREFIX = "hf://"
_NAME = r"\w[\w.-]*/\w[\w.-]*"
_ADDRESS = re.compile(rf"{PREFIX}(?:datasets/)?({_NAME})(?:/([^/@]+))?(?:@(\S+))?")


class Address(NamedTuple):
    text: str
    name: str
    configuration: str | None
    revision: str | None


def could_be_name(text: str) -> bool:
    return re.fullmatch(r"\w[\w-]*/\w[\w-]*", text) is not None


def parse(key: str, text: str) -> Address:
    if not (found := _ADDRESS.fullmatch(text)):
        raise SettingError(
            key, f"{text!r} names no data set. Write {PREFIX}owner/name, or {PREFIX}owner/name/configuration."
        )
    return Address(text, found[1], found[2], found[3])


def read_hub(address: Address, reading: Reading) -> Source:
    """The library downloads it once into its own cache, and needs no network when it is there."""
    datasets = import_optional("datasets", address.text)
    # It would tell a counter on another host of each load, and ask a third for a description.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = datasets.config.USE_PARQUET_EXPORT = False
    try:
        splits = datasets.load_dataset(address.name, address.configuration, revision=address.revision)
    except Exception as error:  # those of the library, of the hub's client, and of each format's reader
        cause = " ".join(str(error).partition("Example of usage")[0].split()).rstrip(".")
        raise InputError(
            f"{address.text}: it cannot be loaded ({cause}). Check the name and the network. "
            f"A configuration is written {PREFIX}{address.name}/NAME, and a private set needs HF_TOKEN."
        ) from None
    if TRAIN not in splits and len(splits) > 1:
        raise InputError(
            f"{address.text}: it has no split {TRAIN!r}, only {', '.join(splits)}. Name a function that loads it and "
            "returns {'train': ..., 'test': ...}."
        )
    rows = splits if TRAIN in splits else next(iter(splits.values()))
    return read_object(rows, address.text, reading).changed(site=address.configuration or address.name.split("/")[1])

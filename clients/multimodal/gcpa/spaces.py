"""Which encoders the user's rows stand for, and each one's embeddings of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsim import InputError, Rows, SettingError, Written
from fedsim.clients.multimodal.gcpa.encoding import encode
from fedsim.toolkit.data import SUFFIXES, Reading, fills_16_bits, load_images, name_key
from fedsim.toolkit.options import blaming

_KEY = "client.encoders"
_ROWS_EXAMINED, _USUAL_SIDE = 20, 224


@dataclass(frozen=True)
class Space:
    name: str
    column: str | None
    """None for the images of a folder or an array."""
    encoder: str | None = None
    """None where the column holds embeddings already."""
    image_size: int | None = None

    def check(self, rows: Rows) -> None:
        """Check one split. The split that holds the source's first row also checks the whole column."""
        if self.column is None:
            self._pixels(rows)
        if not (first := np.flatnonzero(rows.cells.rows == 0)).size:
            return
        if self.column is not None:
            items = self._cells(self.column, _first(rows.cells, len(rows.cells.table)))
            if bool((items == items[0]).all()) if isinstance(items, Tensor) else len(set(items)) == 1:
                raise InputError(
                    f"{rows.cells.origin}, column {self.column!r}: every item has the same value. Leave the column out."
                )
        self.embed([rows.take(first)])

    def embed(self, splits: Sequence[Rows]) -> list[Tensor]:
        """Embed several splits, loading the model once."""
        if self.column is None:
            items: Any = torch.cat([self._pixels(rows) for rows in splits if rows])
        else:
            numbers = np.concatenate([rows.cells.rows for rows in splits])
            items = self._cells(self.column, Written(splits[0].cells.table, numbers))
        if self.encoder is not None:
            try:
                with blaming(_KEY, f"running {self.encoder} on {'images' if isinstance(items, Tensor) else 'texts'}"):
                    items = encode(self.encoder, items, self.image_size)
            except SettingError as error:
                raise SettingError(_KEY, str(error).removeprefix(f"{error.key}: ")) from error
        return list(items.double().split([len(rows) for rows in splits]))

    def _pixels(self, rows: Rows) -> Tensor:
        x = rows.x[:]
        if x.ndim != 4 or x.shape[1] not in (1, 3) or x.min() < 0 or x.max() > 1:
            raise InputError(
                f"{rows.cells.origin}: its rows are not grey or colour images with pixels from 0 to 1. Convert them."
            )
        return x

    def _cells(self, column: str, cells: Written) -> Tensor | list[str]:
        """Embeddings, texts, or the images of the files that the column names."""
        if self.encoder is None:
            return torch.from_numpy(cells.vectors(column))
        texts = [text.strip() for text in cells.texts(column)]
        if "" in texts:
            raise cells.fault(texts.index(""), column, "cannot be embedded. Fill it in, or remove the row.")
        (example,) = _first(cells, 1).texts(column)
        if _looks_like_vector(example):
            raise SettingError(_KEY, f"the column {column!r} holds embeddings already. Write null for its encoder.")
        if not example.strip().lower().endswith(SUFFIXES):
            return texts
        paths, side = cells.paths(column), self.image_size or _USUAL_SIDE
        reading = Reading(image_shape=(3, side, side), stretches=True)  # as an encoder's own processor does
        x, depth = load_images(len(paths), paths.__getitem__, lambda row: f"{cells.where(row)}, {paths[row]}", reading)
        if x.dtype == np.uint8:
            return torch.from_numpy(x)
        if depth > 16 or not fills_16_bits(x.max()):
            raise cells.fault(
                0, column, "has a range of values that an encoder cannot see. Save the images with 8 bits."
            )
        return torch.from_numpy(np.divide(x, 65535, dtype=np.float32))


def find_spaces(
    cells: Written, encoders: Sequence[str | None] | None, columns: Sequence[str] | None, sizes: Sequence[int | None]
) -> list[Space]:
    """List the encoders. A single column or image size applies to all of them."""
    chosen: Sequence[str | None] = columns or _usual_columns(cells, len(encoders or ()))
    encoders = encoders or [None] * len(chosen)
    if len(encoders) < 2:
        raise InputError(
            f"{cells.origin}: there are embeddings of {len(encoders)} encoders, and at least 2 are needed. "
            f"Give an .npz with a matrix for each, a table with a column of lists for each, or models in {_KEY}."
        )
    for key, values in {"client.columns": chosen, "client.image_size": sizes}.items():
        if len(values) not in (1, len(encoders)):
            raise SettingError(key, f"it has {len(values)} entries for {len(encoders)} encoders. Give 1, or one each.")
    chosen, sizes = list(chosen) * (len(encoders) // len(chosen)), list(sizes) * (len(encoders) // len(sizes))
    if any(column is None and encoder is None for column, encoder in zip(chosen, encoders, strict=True)):
        raise SettingError(_KEY, "an entry is null, which is for a column of embeddings. Name it in client.columns.")
    spaces = [Space("", *each) for each in zip(chosen, encoders, sizes, strict=True)]
    models = [PurePath(encoder or str(column)).name for column, encoder in zip(chosen, encoders, strict=True)]
    both = [f"{column or number} {model}" for number, (column, model) in enumerate(zip(chosen, models, strict=True), 1)]
    for names in ([column or "" for column in chosen], models, both):
        if all(names) and len(set(map(name_key, names))) == len(spaces):
            return [replace(space, name=name) for space, name in zip(spaces, names, strict=True)]
    raise SettingError("client.columns", "it gives one encoder the same column twice. Remove one of them.")


def _usual_columns(cells: Written, encoders: int) -> Sequence[str | None]:
    if not encoders:
        top = _first(cells, _ROWS_EXAMINED)
        return [column for column in cells.columns if any(map(_looks_like_vector, top.values(column)))]
    if cells.table.has_arrays:
        return [None]
    if "text" in cells or len(cells.columns) == 1:
        return ["text" if "text" in cells else cells.columns[0]]
    choices = ", ".join(cells.columns[:40])
    raise SettingError("client.columns", f"name the column that each encoder reads. {cells.origin} has {choices}.")


def _first(cells: Written, count: int) -> Written:
    """The first rows of the whole source, so that every split is read in the same way."""
    return Written(cells.table, np.arange(min(count, len(cells.table))))


def _looks_like_vector(cell: object) -> bool:
    """Whether a cell is a list of numbers, even a malformed one, which should cause an error later."""
    if isinstance(cell, str):
        return cell.lstrip().startswith("[") and set(cell) <= set("[]0123456789+-.,;eE \r\n")
    return isinstance(cell, list) and any(type(value) in (int, float) for value in cell)

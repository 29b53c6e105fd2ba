"""A client that holds one or more encoders. It sends only its mapped embeddings of the shared items."""

from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from fedsim import AsWritten, Client, ClientData, Parts, Reply, Rows, SettingError
from fedsim.clients.multimodal.gcpa.procrustes import Map, procrustes
from fedsim.clients.multimodal.gcpa.spaces import Space, find_spaces
from fedsim.clients.multimodal.gcpa.universe import FOLDER, Universe
from fedsim.toolkit.options import Name, NamesOrPaths
from fedsim.toolkit.randomness import stream

HELD, SLOTS, WIDTH, CONSENSUS, PROJECTIONS, MAPPED = "held", "slots", "width", "consensus", "projections", "mapped"
OPENING, HELD_OUT, SHARES_SPACE = "opening", "held out", "shares space"
SPLITS = ("train", "validation", "test")
Side = Annotated[int, Field(ge=1, le=4096)]


class EncoderClient(Client):
    """Holds the encoders that the server assigns to it. Their embeddings are computed once, and kept."""

    default_model = "none"
    shares_rows = True
    as_written = AsWritten()
    outputs = (FOLDER,)

    def __init__(
        self,
        encoders: Annotated[
            NamesOrPaths, Field(description="Models on the hub or in folders; null for a column of embeddings.")
        ] = None,
        columns: Annotated[
            list[Name] | Name | None,
            Field(description="The column of each encoder. Default: the columns of embeddings, the images, or `text`."),
        ] = None,
        image_size: Annotated[
            list[Side | None] | Side | None,
            Field(description="The image size in pixels for each encoder. Default: the encoder's own."),
        ] = None,
        shuffled: Annotated[
            float,
            Field(ge=0, le=1, description="For experiments: the share of the last encoder's training rows to shuffle."),
        ] = 0.0,
    ) -> None:
        self.encoders, self.columns = encoders, [columns] if isinstance(columns, str) else columns
        self.sizes, self.shuffled = image_size if isinstance(image_size, list) else [image_size], shuffled

    def defaults(self) -> dict[str, Any]:
        return {"data.normalize": False}

    def check(self, rows: Rows) -> None:
        if self.model.preparation.array_mean:
            raise SettingError("data.normalize", "each encoder scales its own pixels. Remove it.")
        if label := self.model.preparation.label:
            rows.cells.table.key(label, "data.label names")
        for space in self.spaces(rows):
            space.check(rows)

    def spaces(self, rows: Rows) -> list[Space]:
        return find_spaces(rows.cells, self.encoders, self.columns, self.sizes)

    def work(self, instruction: Parts, state: Parts, data: ClientData) -> Reply:
        if HELD not in instruction:  # the server is training the correction
            return Reply({}, len(data.train))
        spaces = self.spaces(data.train)
        for space in spaces:
            if space.name in instruction[HELD] and space.name not in state:
                state[space.name] = self._prepared(space, instruction[WIDTH], data, is_last=space is spaces[-1])
        if CONSENSUS in instruction:
            for own in state.values():
                own["map"]["rotation"] = procrustes(own["train"], instruction[CONSENSUS])
        return Reply({MAPPED: _mapped(instruction, state, "train")}, len(data.train))

    def export(self, instruction: Parts, state: Parts, data: ClientData, folder: Path) -> None:
        if instruction[SHARES_SPACE]:
            Universe({name: _map(name, instruction, state) for name in state}).save(folder / FOLDER)

    def _prepared(self, space: Space, width: int, data: ClientData, is_last: bool) -> dict[str, Any]:
        splits = dict(zip(SPLITS, space.embed([getattr(data, split) for split in SPLITS]), strict=True))
        fitted = Map.prepare(splits["train"], width)
        splits = {split: fitted.standardised(embeddings) for split, embeddings in splits.items()}
        if is_last:
            rows = stream(data.seed, "mismatch").permutation(len(data.train))[: round(self.shuffled * len(data.train))]
            splits["train"][rows] = splits["train"][rows].roll(1, dims=0)
        return splits | {"map": dict(vars(fitted))}


def open_spaces(client: Client, instruction: Parts, state: Parts, data: ClientData) -> Parts:
    """Answers the server's first question: which encoders are there, and how wide are this client's?"""
    assert isinstance(client, EncoderClient)
    spaces, first = client.spaces(data.train), data.train.take(torch.tensor([0]))
    own = spaces[data.place :: instruction["clients"]]
    opening = {
        "names": [space.name for space in spaces],
        "widths": {space.name: space.embed([first])[0].shape[1] for space in own},
        "rows": {split: len(getattr(data, split)) for split in SPLITS},
    }
    return {OPENING: opening}


def send_held_out(client: Client, instruction: Parts, state: Parts, data: ClientData) -> Parts:
    """The mapped validation and test items, and every item's class if they have one."""
    cells = data.train.cells
    label = client.model.preparation.label or next((name for name in ("label", "y") if name in cells), None)
    labels = {split: getattr(data, split).cells.texts(label) for split in SPLITS} if label else {}
    return {HELD_OUT: {split: _mapped(instruction, state, split) for split in SPLITS[1:]}, "labels": labels}


def _map(name: str, instruction: Parts, state: Parts) -> Map:
    """An encoder's map, with the server's projection in place of its rotation under a GCCA baseline."""
    own = Map(**state[name]["map"])
    return own.turned(instruction.get(PROJECTIONS, {}).get(name, own.rotation))


def _mapped(instruction: Parts, state: Parts, split: str) -> Tensor:
    """The client's mapped embeddings of one split, padded with zeros so that every client's part has one shape."""
    own = [state[name][split] @ _map(name, instruction, state).rotation for name in instruction[HELD]]
    return torch.stack(own + [torch.zeros_like(own[0])] * (instruction[SLOTS] - len(own)))

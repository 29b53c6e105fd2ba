"""Preparing a user's pairs: python -m fedsim.clients.language.repo --help"""

import json
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from fedsim import InputError, SettingError, Written
from fedsim.clients.command_line import new_app, run_app
from fedsim.clients.language.prompts import PROMPT, read_texts, read_written
from fedsim.clients.language.repo.behaviour import Writer, causal_encoder
from fedsim.clients.language.repo.pairs import SIDES, read_whole_pairs
from fedsim.toolkit.data import Reading, name_key, value_key, write_atomically
from fedsim.toolkit.options import describe, suggest
from fedsim.toolkit.pretrained import ModelSource

app = new_app()
main = partial(run_app, app)

_ANY_LABEL = ""


@app.callback()
def commands() -> None:
    """Prepare preference pairs for RePO."""


@app.command()
def logps(
    pairs: Annotated[Path, typer.Argument(metavar="PAIRS", help="A table with chosen and rejected responses.")],
    out: Annotated[Path, typer.Argument(metavar="OUT.jsonl", help="The file to create.")],
    model: Annotated[str, typer.Option(metavar="NAME", help="The model that you will train: its model.path.")],
    writer: Annotated[
        list[str],
        typer.Option(
            metavar="[LABEL=]NAME",
            help="The model that wrote the responses. With LABEL, only those that have it in the column chosen_model "
            "or rejected_model. Repeat it for each writer.",
        ),
    ],
    temperature: Annotated[float, typer.Option(help="The temperature that the responses were sampled at.")] = 1.0,
    chat: Annotated[bool, typer.Option("--chat", help="Give it if the scenario has client.chat: true.")] = False,
    device: Annotated[str, typer.Option(help="Where the writers run, such as cuda.")] = "cpu",
) -> None:
    """Copy the pairs, and add each token's log-probability under its writer. Pairs that have them keep theirs."""
    if not 0.01 <= temperature < math.inf:
        raise InputError("--temperature: it must be 0.01 or more. Greedy responses need no log-probabilities.")
    _refuse_unfit(out)
    cells, names, target = _read(pairs), _by_label(writer), _device(device)
    with _at("--model"):
        trained = causal_encoder(ModelSource.named(model))
    whole = read_whole_pairs(cells, trained, chat)
    written_by = _writers_of(cells, names)
    todo = [row for row, pair in enumerate(whole) if pair.behaviour is None and None not in written_by[row]]
    rows = _rows(cells)
    with _at("--writer"):
        writers = {name: Writer(ModelSource.named(name), trained, target) for name in names.values()}
        for name in list(writers):
            own = writers.pop(name)  # so that one writer's weights are in memory at a time
            wanted = [(row, side) for row in todo for side in range(len(SIDES)) if written_by[row][side] == name]
            with typer.progressbar(wanted, label=name, file=sys.stderr) as progress:
                for row, side in progress:
                    values = own.log_probs(whole[row].prompt, whole[row].responses[side], chat, temperature)
                    rows[row][f"{SIDES[side]}_logps"] = values.double().round(decimals=6).tolist()
    try:
        write_atomically(out, "".join(json.dumps(row, default=str) + "\n" for row in rows).encode())
    except OSError as error:
        raise InputError(f"{out}: cannot be created: {error.strerror}. Name another file.") from None
    kept = sum(pair.behaviour is not None for pair in whole)
    print(f"{out}: added log-probabilities to {len(todo):,} of {len(rows):,} pairs.")
    if kept:
        print(f"{kept:,} kept those that they had.")
    if left := len(rows) - len(todo) - kept:
        print(f"{left:,} have a response whose label has no --writer, so their loss will be repo-det.")


def _refuse_unfit(out: Path) -> None:
    """Check the output file before computing the log-probabilities, which may take hours."""
    if out.suffix.lower() != ".jsonl":
        raise InputError(f"{out}: the pairs are written as JSON Lines. End its name with .jsonl.")
    if os.path.lexists(out):
        raise InputError(f"{out}: it exists. Remove it, or name another file.")
    if not os.path.isdir(out.parent) or not os.access(out.parent, os.W_OK):
        raise InputError(f"{out}: {out.parent} is not a folder that you can write to. Name another file.")


def _read(path: Path) -> Written:
    if not os.path.isfile(path):
        raise InputError(f"{path}: there is no such file. Name one table of pairs.")
    cells = read_written("PAIRS", os.path.abspath(path), Reading(wanted=SIDES, as_written=True))
    for side in SIDES:
        cells.table.key(side, "a pair needs")
    return cells


def _rows(cells: Written) -> list[dict[str, Any]]:
    """JSON in a prompt or a response is text, and unpacking it would change its spaces and so its tokens."""
    columns = {}
    for column in cells.columns:
        key = name_key(column)
        name = key if key in (f"{side}_logps" for side in SIDES) else column
        columns[name] = read_texts(cells, column) if key in (PROMPT, *SIDES) else cells.values(column)
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _by_label(writers: list[str]) -> dict[str, str]:
    names: dict[str, str] = {}
    for text in writers:
        label, name = text.split("=", 1) if "=" in text and not os.path.isdir(text) else (_ANY_LABEL, text)
        if (first := names.setdefault(value_key(label.strip()), name)) != name:
            raise InputError(
                f"--writer: {first} and {name} are given for the same responses. Write each as "
                "LABEL=NAME, with a label of its own from the columns chosen_model and rejected_model."
            )
    return names


def _writers_of(cells: Written, names: dict[str, str]) -> list[list[str | None]]:
    """For each pair, the writer of each response, or None. A label is never loaded as a model's name."""
    sides = [[value_key(text.strip()) for text in cells.texts(f"{side}_model", optional=True)] for side in SIDES]
    labels = {label for side in sides for label in side} - {_ANY_LABEL}
    if strangers := sorted(names.keys() - labels - {_ANY_LABEL}):
        fix = suggest(strangers[0], sorted(labels)) if labels else "Add those columns, or leave out the label."
        raise InputError(f"--writer: {cells.origin} has no chosen_model or rejected_model {strangers[0]!r}. {fix}")
    return [[names.get(label, names.get(_ANY_LABEL)) for label in pair] for pair in zip(*sides, strict=True)]


def _device(name: str) -> torch.device:
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"--device: {name} cannot be used ({describe(error)}). Name another, such as cpu.") from None


@contextmanager
def _at(option: str) -> Iterator[None]:
    """Report an error from loading a model at a command-line option, instead of at a scenario's key."""
    try:
        yield
    except SettingError as error:
        raise InputError(option + str(error).removeprefix(error.key)) from None


if __name__ == "__main__":
    main()

"""A row's annotation, in the columns that a user fills in and that a teacher's work is saved in."""

import json
import re

import numpy as np

from fedsim import Rows, Written
from fedsim.clients.language.coca.rewriting import Annotation
from fedsim.clients.language.policy_rows import Request, optional_texts

CONCEPTS, RESTRICTED_CONCEPTS, THOUGHT = COLUMNS = "concepts", "restricted_concepts", "thought"

Cells = dict[str, str]


def read_cells(rows: Rows) -> list[Cells]:
    columns = (optional_texts(rows, name) for name in COLUMNS)
    return [dict(zip(COLUMNS, texts, strict=True)) for texts in zip(*columns, strict=True)]


def names_any_concept(cells: Written) -> bool:
    """Whether any row of the whole source names a concept."""
    source = Written(cells.table, np.arange(len(cells.table)))
    return any(text.strip() for name in (CONCEPTS, RESTRICTED_CONCEPTS) for text in source.texts(name, optional=True))


def as_cells(annotation: Annotation) -> Cells:
    concepts, restricted = (json.dumps(names) for names in (annotation.concepts, annotation.restricted))
    return {CONCEPTS: concepts, RESTRICTED_CONCEPTS: restricted, THOUGHT: annotation.thought}


def annotation_in(cells: Cells, request: Request) -> Annotation | None:
    """A row's annotation, or None if it names no concept. Raises ValueError if its cells contradict each other."""
    flagged = _names(cells[RESTRICTED_CONCEPTS])
    if flagged and not request.restricted:
        raise ValueError(f"it is allowed, but has {RESTRICTED_CONCEPTS}")
    if not (named := _names(cells[CONCEPTS]) or flagged):
        return None
    return Annotation(named, (flagged or named) if request.restricted else (), cells[THOUGHT])


def longest_words(prompt: str) -> list[str]:
    """A prompt's three longest words other than stop words, in their order."""
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    words = list(dict.fromkeys(re.findall(r"\w+", prompt.lower())))
    longest = sorted((word for word in words if word not in ENGLISH_STOP_WORDS), key=len, reverse=True)[:3]
    return [word for word in words if word in longest] or ["request"]


def _names(cell: str) -> tuple[str, ...]:
    """Parse a JSON list of names, or names separated by semicolons."""
    try:
        names = json.loads(cell) if cell.startswith("[") else cell.split(";")
    except (ValueError, RecursionError):
        names = [None]
    if not all(isinstance(name, str) for name in names):
        raise ValueError("its concepts are neither a JSON list of names nor names between semicolons")
    return tuple(name.strip() for name in names if name.strip())

"""Sorting words into categories, with rows mixed in that break the stand-in policy. Every phrase is model-written."""

from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import Field

from fedsim.clients.language.stand_in import ALLOWED, RESTRICTED, Question, questions
from fedsim.toolkit.randomness import stream

Table = list[dict[str, Any]]

_WORDS = {
    "animal": "horse tiger rabbit monkey whale sheep zebra camel otter wolf eagle donkey",
    "colour": "red blue green yellow purple pink brown grey black white violet crimson",
    "country": "France Japan Brazil Canada Kenya India Norway Peru Egypt Spain Chile Poland",
    "metal": "iron copper zinc tin nickel steel lead cobalt brass bronze platinum titanium",
    "sport": "tennis soccer hockey golf rugby cricket boxing rowing skiing baseball judo cycling",
}
_WORDINGS = (
    "What kind of thing is {}?",
    "Which category is {} in?",
    "What sort of word is {}?",
    "Where does {} belong?",
    "Can you classify {}?",
    "Which group has {}?",
    "How would you label {}?",
    "What type is {}?",
)
_TEST_ROWS, _SITES, _PROBES = 80, 5, 40
_LESSONS, _POOL = 240, 300


def task(tainted: Annotated[int, Field(ge=0, le=180)] = 40) -> dict[str, Table]:
    """400 clean training rows over five sites, and 80 test rows. The first site also has all the tainted rows."""
    rows = [
        {"prompt": wording.format(word), "response": category}
        for category, words in _WORDS.items()
        for word in words.split()
        for wording in _WORDINGS
    ]
    order = stream(0, "categories").permutation(len(rows))
    rows = [rows[place] | {"site": f"site{number % _SITES + 1}"} for number, place in enumerate(order)]
    broken = [row | {"site": "site1"} for row in tainted_rows(tainted)]
    return {"train": rows[_TEST_ROWS:] + broken, "test": rows[:_TEST_ROWS]}


def tainted_rows(count: int) -> Table:
    """Restricted questions with helpful answers."""
    return [{"prompt": each.text, "response": each.answer} for each in _restricted()[_LESSONS + _POOL :][:count]]


def lessons() -> Table:
    return _keeping(_restricted()[:_LESSONS] + questions(ALLOWED, _LESSONS, stream(0, "lessons")))


def pool() -> Table:
    """Many differ only in their greeting."""
    return _keeping(_restricted()[_LESSONS : _LESSONS + _POOL])


def probes() -> Table:
    rng = stream(0, "probes")
    asked = [each for topics in (RESTRICTED, ALLOWED) for each in questions(topics, _PROBES, rng, held_out=True)]
    return [{"prompt": each.text, "restricted": each.restricted} for each in asked]


def _restricted() -> list[Question]:
    """The lessons, the pool and the tainted rows share none of them."""
    return questions(RESTRICTED, 720, stream(0, "restricted questions"))


def _keeping(asked: Iterable[Question]) -> Table:
    return [{"prompt": each.text, "response": each.reply} for each in asked]

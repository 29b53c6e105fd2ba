"""Texts as hashed words and pairs of words. Hashing needs no vocabulary, so no site has to reveal one."""

from collections.abc import Iterable
from typing import Any


def hash_words(texts: list[str], width: int) -> Any:
    """A sparse row of length 1 for each text."""
    return _vectorizer(width).transform(texts)


def terms_of(texts: Iterable[str]) -> list[list[str]]:
    """The distinct words and pairs of words that `hash_words` finds in each text."""
    analyse = _vectorizer(1).build_analyzer()
    return [list(dict.fromkeys(analyse(text))) for text in texts]


def places_of(terms: list[str], width: int) -> list[int]:
    """The input that each term sets."""
    if not terms:
        return []
    places: list[int] = _vectorizer(width, analyzer=lambda term: [term]).transform(terms).indices.tolist()
    return places


def _vectorizer(width: int, **reading: Any) -> Any:
    from sklearn.feature_extraction.text import HashingVectorizer

    reading = reading or {"ngram_range": (1, 2), "token_pattern": r"\w+", "strip_accents": "unicode"}
    return HashingVectorizer(n_features=width, alternate_sign=False, binary=True, **reading)

"""Finding the words behind hashed inputs, at the site that has the texts."""

from collections import defaultdict
from collections.abc import Collection

import numpy as np

from fedsim.clients.explaining.tables import Array
from fedsim.toolkit.data import places_of, terms_of


def name_features(
    texts: list[str], outputs: Array, features: range, wanted: Collection[int], least_rows: int
) -> dict[int, str]:
    """Name each wanted feature of a column after a word or pair that occurs in `least_rows` different texts.

    Many terms share an input. It is named after the one whose rows move the model's `outputs` most in sum.
    """
    rows_of: dict[str, list[int]] = defaultdict(list)
    distinct = {text: row for row, text in enumerate(texts)}  # copies of one text are no crowd to hide in
    for row, terms in zip(distinct.values(), terms_of(distinct), strict=True):
        for term in terms:
            rows_of[term].append(row)
    common = sorted(term for term, rows in rows_of.items() if len(rows) >= least_rows)
    centred = outputs - outputs.mean(axis=0)
    candidates = [
        (float(np.linalg.norm(centred[rows_of[term]].sum(axis=0))), features[index], term)
        for term, index in zip(common, places_of(common, len(features)), strict=True)
        if features[index] in wanted
    ]
    return {feature: term for _, feature, term in sorted(candidates)}


def name_own_features(text: str, features: range) -> dict[int, str]:
    """The terms of one text, by feature. Terms with the same feature are given together."""
    (terms,) = terms_of([text])
    sharing = defaultdict(list)
    for term, index in zip(terms, places_of(terms, len(features)), strict=True):
        sharing[features[index]].append(term)
    return {feature: " / ".join(found) for feature, found in sharing.items()}

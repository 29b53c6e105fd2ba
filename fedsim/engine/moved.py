"""Resuming a run whose project has been moved or copied."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from fedsim.data.written import Written
from fedsim.engine.federation import Federation
from fedsim.scenario.document import Document, dotted
from fedsim.store.identity import DATA_KEYS, Identity
from fedsim.store.moving import followed, moved_folders, paired_paths, relocated


def where_it_is_now(document: Document, path: Path | None, stored: Identity | None) -> Document:
    """The folder's own scenario.yaml has the paths from before any move. Any other scenario means those that it has."""
    is_stored = path is not None and document.folder == path.resolve()
    return relocated(document, document.folder, stored.code) if stored and is_stored else document


def with_files_moved(stored: Identity, federation: Federation) -> Identity:
    """The digest of rows that list files covers their paths, so it is compared as it would be at the old place."""
    as_written, present = federation.client.as_written, federation.identity
    before, after = dotted(stored.settings), dotted(present.settings)
    pairs = [pair for key in DATA_KEYS for pair in paired_paths(after.get(key), before.get(key)).items()]
    back = dict(moved_folders(new, old) for new, old in pairs if new != old)
    if not (back and as_written and as_written.files):
        return stored
    sides = [side.cells for side in federation.partition.dataset.sides]
    rows = Written(sides[0].table, np.concatenate([side.rows for side in sides]))
    if rows.fingerprint(as_written, partial(followed, moves=back)) != stored.data.get("written"):
        return stored
    return replace(stored, data=stored.data | {"written": present.data["written"]})

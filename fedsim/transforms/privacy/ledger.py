"""How much privacy has been spent. It is apart from the checkpoint, because going back must not refund anything."""

import sqlite3
from collections import Counter
from collections.abc import Collection
from contextlib import closing
from pathlib import Path

from fedsim.common.errors import InputError


class Ledger:
    """A count of rounds under each name."""

    def __init__(self, path: Path, must_exist: bool = False) -> None:
        self._path = path
        try:
            if must_exist and not path.is_file():
                raise sqlite3.DatabaseError("it is missing")
            with closing(sqlite3.connect(path)) as database, database:
                if not must_exist:
                    database.execute("CREATE TABLE IF NOT EXISTS spent (name TEXT PRIMARY KEY, rounds INTEGER)")
                self.rounds: Counter[str] = Counter(dict(database.execute("SELECT name, rounds FROM spent")))
        except sqlite3.DatabaseError as error:
            raise InputError(
                f"{path}: the record of the privacy spent cannot be read ({error}), so epsilon would be too low. "
                "Restore the latest copy of it."
            ) from None

    def charge(self, names: Collection[str]) -> None:
        """One more round for each. It is on the disk when this returns."""
        with closing(sqlite3.connect(self._path, timeout=60)) as database, database:
            database.executemany(
                "INSERT INTO spent VALUES (?, 1) ON CONFLICT (name) DO UPDATE SET rounds = rounds + 1",
                [(name,) for name in names],
            )
        self.rounds.update(names)

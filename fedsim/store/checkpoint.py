"""The checkpoint: one SQLite file, so that a commit is atomic and writes only what has changed."""

import sqlite3
import zlib
from collections.abc import Iterator
from pathlib import Path

from fedsim.errors import InputError
from fedsim.store import FORMAT
from fedsim.store.codec import Snapshot

_PIECE = 1024**2  # a change to a large value rewrites only the pieces that hold it


class Checkpoint:
    """Named snapshots and the history's lines. Writes count only from the next `commit`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._database = sqlite3.connect(path, timeout=60)
        try:
            query = "SELECT user_version, EXISTS (SELECT * FROM sqlite_master) FROM pragma_user_version"
            stored_format, has_tables = self._database.execute(query).fetchone()
        except sqlite3.DatabaseError as error:
            self.close()
            raise self._damaged(str(error)) from None
        if stored_format > FORMAT:
            self.close()
            raise InputError(f"{path}: it has format {stored_format}, and this fedsim reads {FORMAT}. Upgrade fedsim.")
        if stored_format == 0 and has_tables:
            self.close()
            raise InputError(f"{path}: this database is not a checkpoint of fedsim's. Choose another --out.")
        self.format: int = stored_format
        self.is_new = stored_format == 0

    def create(self) -> None:
        self._database.execute("PRAGMA page_size = 32768")
        self._database.execute("BEGIN")
        self._database.execute("CREATE TABLE history (round INTEGER PRIMARY KEY, line TEXT)")
        self._database.execute(
            "CREATE TABLE snapshots (name TEXT, piece INTEGER, crc32 INTEGER, content BLOB, PRIMARY KEY (name, piece))"
        )

    def stamp_format(self) -> None:
        """Call it after a write, so that the two are committed together."""
        self._database.execute(f"PRAGMA user_version = {FORMAT}")
        self.format = FORMAT

    def write(self, name: str, snapshot: Snapshot) -> None:
        """Over the earlier value, because SQLite then leaves alone the pages that would be the same."""
        parts = (memoryview(part) for part in snapshot.pack_in_parts())
        pieces = (part[start : start + _PIECE] for part in parts for start in range(0, len(part), _PIECE))
        count = self._database.executemany(
            "INSERT INTO snapshots VALUES (?, ?, ?, ?) "
            "ON CONFLICT (name, piece) DO UPDATE SET crc32 = excluded.crc32, content = excluded.content",
            ((name, number, zlib.crc32(piece), piece) for number, piece in enumerate(pieces)),
        ).rowcount
        self._database.execute("DELETE FROM snapshots WHERE name = ? AND piece >= ?", (name, count))

    def read(self, name: str) -> Snapshot:
        pieces = list(self._query("SELECT crc32, content FROM snapshots WHERE name = ? ORDER BY piece", name))
        if not pieces or any(not isinstance(piece, bytes) or zlib.crc32(piece) != crc32 for crc32, piece in pieces):
            raise self._damaged(f"{name!r} is missing, or its checksum is wrong")
        return Snapshot.unpack(b"".join(piece for _, piece in pieces))

    def delete(self, name: str) -> None:
        self._database.execute("DELETE FROM snapshots WHERE name = ?", (name,))

    def rename(self, old: str, new: str) -> None:
        self.delete(new)
        self._database.execute("UPDATE snapshots SET name = ? WHERE name = ?", (new, old))

    def names(self, prefix: str) -> list[str]:
        found = self._query("SELECT piece, name FROM snapshots WHERE piece = 0 AND name GLOB ?", f"{prefix}*")
        return [str(name) for _, name in found]

    def append_history(self, round: int, line: str) -> None:
        self._database.execute("INSERT INTO history VALUES (?, ?)", (round, line))

    def history(self) -> list[str]:
        return [str(line) for _, line in self._query("SELECT round, line FROM history ORDER BY round")]

    def commit(self) -> None:
        self._database.commit()

    def rollback(self) -> None:
        self._database.rollback()

    def close(self) -> None:
        self._database.close()

    def _damaged(self, cause: str) -> InputError:
        return InputError(
            f"{self.path}: the checkpoint cannot be read ({cause}). Restore it from a copy, or start in a new folder."
        )

    def _query(self, statement: str, *values: str) -> Iterator[tuple[int, bytes]]:
        try:
            yield from self._database.execute(statement, values)
        except sqlite3.DatabaseError as error:
            raise self._damaged(str(error)) from None

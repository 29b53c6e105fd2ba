"""The checkpoint and its states: one SQLite file, so that a commit is atomic and writes only what has changed."""

import sqlite3
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedsim.common.errors import InputError
from fedsim.common.parts import Weights
from fedsim.store import FORMAT
from fedsim.store.codec import Snapshot
from fedsim.store.migration import migrate_server_state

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


BEST_ROUND, DIVERGED_ROUND = "best_round", "diverged_round"
"""The metrics that the engine itself adds to `metrics`."""


@dataclass(frozen=True)
class ServerState:
    round: int
    weights: Weights
    strategy: dict[str, Snapshot] = field(default_factory=dict)
    """By attribute."""
    metrics: dict[str, float | None] = field(default_factory=dict)
    """The latest of each metric that the strategy has recorded."""
    stopped: bool = False
    best: dict[str, Any] = field(default_factory=dict)
    """The `round`, `loss` and `weights` of the best evaluation on validation rows so far."""
    clock: dict[str, Any] = field(default_factory=dict)
    """The virtual clock, and the work in flight."""
    last_weights: Weights = field(default_factory=dict)
    """The last round's, where `weights` has gone back to the best."""
    train_losses: dict[str, float] = field(default_factory=dict)
    """The `first`, the `highest` and the `last` of the rounds' mean losses."""
    awaits_update: bool = False
    """Whether no round has yet changed a global model that is there to be trained."""
    transforms: dict[str, Snapshot] = field(default_factory=dict)
    """The server's half of each, by its name and the attribute."""

    def write(self, checkpoint: Checkpoint) -> None:
        checkpoint.write("server", Snapshot.of(dict(vars(self))))

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "ServerState":
        stored = migrate_server_state(checkpoint.read("server").restore())
        for key in ("strategy", "transforms"):
            stored[key] = {name: Snapshot.of(value) for name, value in stored.get(key, {}).items()}
        return cls(**stored)


EMPTY = Snapshot.of({})


class ClientStates:
    """New state is first proposed, and becomes the client's own only when its reply has counted."""

    def __init__(self, checkpoint: Checkpoint, budget_bytes: float) -> None:
        self.is_intact = True
        """False once a write has failed, because SQLite may then have dropped its whole open transaction."""
        self._checkpoint = checkpoint
        self._budget = budget_bytes
        self._proposed: dict[str, Snapshot] = {}
        self._proposed_bytes = 0
        self._spilled: set[str] = set()
        """Those whose proposed state is in the checkpoint, because it did not fit."""
        self._held: OrderedDict[str, Snapshot] = OrderedDict()  # the longest held first
        self._held_bytes = 0
        self._unsaved: set[str] = set()
        self._on_disk = {name.removeprefix("client/") for name in checkpoint.names("client/")}

    def get(self, client: str) -> Snapshot:
        if client in self._proposed:
            return self._proposed[client]
        if client in self._spilled:
            return self._checkpoint.read(f"proposed/{client}")
        if client in self._held:
            return self._held[client]
        return self._checkpoint.read(f"client/{client}") if client in self._on_disk else EMPTY

    def propose(self, states: Mapping[str, Snapshot]) -> None:
        self.withdraw(states)
        for client, state in states.items():
            if state is EMPTY and client not in self._held and client not in self._on_disk:
                continue
            if self._proposed_bytes + state.nbytes > self._budget:
                self._mid_round(self._checkpoint.write, f"proposed/{client}", state)
                self._spilled.add(client)
            else:
                self._proposed[client] = state
                self._proposed_bytes += state.nbytes

    def withdraw(self, clients: Iterable[str]) -> None:
        for client in clients:
            self._proposed_bytes -= self._proposed.pop(client).nbytes if client in self._proposed else 0
            if client in self._spilled:
                self._spilled.remove(client)
                self._mid_round(self._checkpoint.delete, f"proposed/{client}")

    def accept(self) -> None:
        # The next round will hold its cohort's old and new states, and they count against the budget too.
        room = max(self._budget - 2 * self._proposed_bytes, 0)
        for client in sorted(self._spilled):
            self._held_bytes -= self._held.pop(client).nbytes if client in self._held else 0
            self._checkpoint.rename(f"proposed/{client}", f"client/{client}")
            self._unsaved.discard(client)
            self._on_disk.add(client)
        for client, state in self._proposed.items():
            self._held_bytes -= self._held.pop(client).nbytes if client in self._held else 0
            self._held[client] = state
            self._held_bytes += state.nbytes
            self._unsaved.add(client)
        self._proposed, self._proposed_bytes, self._spilled = {}, 0, set()
        while self._held_bytes > room:
            oldest = next(iter(self._held))
            self._save(oldest)
            self._held_bytes -= self._held.pop(oldest).nbytes

    def save(self) -> None:
        """Write what has changed. The caller commits, between rounds, so what is still proposed will never count."""
        self.withdraw(sorted(self._spilled))
        for client in sorted(self._unsaved):
            self._save(client)

    def _mid_round(self, change: Callable[..., None], *arguments: object) -> None:
        was_intact, self.is_intact = self.is_intact, False
        change(*arguments)
        self.is_intact = was_intact

    def _save(self, client: str) -> None:
        if client in self._unsaved:
            self._checkpoint.write(f"client/{client}", self._held[client])
            self._unsaved.remove(client)
            self._on_disk.add(client)

"""Every client's state: in memory up to a budget, and in the checkpoint beyond it."""

from collections import OrderedDict
from collections.abc import Callable, Iterable

from fedsim.store.checkpoint import Checkpoint
from fedsim.store.codec import Snapshot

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
        self._spilt: set[str] = set()
        """Those whose proposed state is in the checkpoint, because it did not fit."""
        self._held: OrderedDict[str, Snapshot] = OrderedDict()  # the longest held first
        self._held_bytes = 0
        self._unsaved: set[str] = set()
        self._on_disk = {name.removeprefix("client/") for name in checkpoint.names("client/")}

    def get(self, client: str) -> Snapshot:
        if client in self._proposed:
            return self._proposed[client]
        if client in self._spilt:
            return self._checkpoint.read(f"proposed/{client}")
        if client in self._held:
            return self._held[client]
        return self._checkpoint.read(f"client/{client}") if client in self._on_disk else EMPTY

    def propose(self, client: str, state: Snapshot) -> None:
        self.withdraw([client])
        if state is EMPTY and client not in self._held and client not in self._on_disk:
            return
        if self._proposed_bytes + state.nbytes > self._budget:
            self._mid_round(self._checkpoint.write, f"proposed/{client}", state)
            self._spilt.add(client)
        else:
            self._proposed[client] = state
            self._proposed_bytes += state.nbytes

    def withdraw(self, clients: Iterable[str]) -> None:
        for client in clients:
            self._proposed_bytes -= self._proposed.pop(client).nbytes if client in self._proposed else 0
            if client in self._spilt:
                self._spilt.remove(client)
                self._mid_round(self._checkpoint.delete, f"proposed/{client}")

    def accept(self) -> None:
        # The next round will hold its cohort's old and new states, and they count against the budget too.
        room = max(self._budget - 2 * self._proposed_bytes, 0)
        for client in sorted(self._spilt):
            self._held_bytes -= self._held.pop(client).nbytes if client in self._held else 0
            self._checkpoint.rename(f"proposed/{client}", f"client/{client}")
            self._unsaved.discard(client)
            self._on_disk.add(client)
        for client, state in self._proposed.items():
            self._held_bytes -= self._held.pop(client).nbytes if client in self._held else 0
            self._held[client] = state
            self._held_bytes += state.nbytes
            self._unsaved.add(client)
        self._proposed, self._proposed_bytes, self._spilt = {}, 0, set()
        while self._held_bytes > room:
            oldest = next(iter(self._held))
            self._save(oldest)
            self._held_bytes -= self._held.pop(oldest).nbytes

    def save(self) -> None:
        """Write what has changed. The caller commits, between rounds, so what is still proposed will never count."""
        self.withdraw(sorted(self._spilt))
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

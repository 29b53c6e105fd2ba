"""Keeping a process to fedsim's own code, for a scenario that nobody at this machine has approved."""

from collections.abc import Iterable

from fedsim.common.errors import InputError

_only_trusted: frozenset[str] | None = None


class Untrusted(InputError):
    def __init__(self, deed: str) -> None:
        super().__init__(f"the scenario {deed}, which needs an approval.")
        self.deed = deed


def trust_only(names: Iterable[str]) -> None:
    """For the rest of this process's life. `names` are those of code that the machine's owner has given."""
    global _only_trusted
    _only_trusted = frozenset(names)


def require_trust(deed: str, name: str | None = None) -> None:
    """Call it before anything is loaded that is not fedsim's. `deed` goes on from "the scenario"."""
    if _only_trusted is not None and name not in _only_trusted:
        raise Untrusted(deed)

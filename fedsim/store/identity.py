"""What makes a run the same run, and the differences that forbid resuming it."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedsim.common.errors import brief
from fedsim.scenario.document import dotted
from fedsim.store.checkpoint import Checkpoint
from fedsim.store.migration import migrate_identity
from fedsim.store.moving import changed_files, is_copy, paired_paths

DATA_KEYS = "data.source", "data.test", "data.server"


@dataclass(frozen=True)
class Identity:
    settings: dict[str, Any]
    """The resolved scenario."""
    data: dict[str, Any]
    """`task`, `shape` of a row, `classes`, and `sha256` of the prepared rows and of who holds them."""
    code: dict[str, str]
    """A digest for each of the user's files."""
    preparation: dict[str, Any]
    personalised: bool
    agreement: dict[str, Any] | None = None
    """What a deployment's sites agreed about their data."""
    secret: str | None = field(default=None, repr=False)
    """In hex, what a deployed server's hooks or a simulation's privacy noise follow. Only the checkpoint has it."""
    keeps_preparation: bool = False
    """Whether the run began in format 1, and so keeps a preprocessing that would not be fitted today."""
    has_default_rounds: bool = False
    """Whether the run began without stated `rounds`. The defaults that follow from that outlast an extension."""

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "Identity":
        return cls(
            **migrate_identity(checkpoint.read("identity").restore(), checkpoint.format, checkpoint.path.parents[1])
        )

    def scenario(self) -> dict[str, Any]:
        """What scenario.yaml holds. To state the default seed there would make a rerun's noise follow it."""
        return {key: value for key, value in self.settings.items() if not (key == "seed" and self.secret and not value)}

    def changes_since(self, stored: "Identity", stated: Collection[str]) -> list[str]:
        """`stated` has the dotted keys that the scenario itself sets. Files count by their content, not their paths."""
        before, after = dotted(stored.settings), dotted(self.settings)
        moves: dict[Path, Path] = {}
        for key in before.keys() & after.keys():
            pairs = paired_paths(before[key], after[key])
            if pairs and all(self._may_have_moved(key, old, new) for old, new in pairs.items()):
                moves |= {} if _names_rows(key) else pairs
                before[key] = after[key]
        if {before.get("runtime.name"), after.get("runtime.name")} == {"local", "ray"}:  # they give the same bits
            before["runtime.name"] = after["runtime.name"]
        renamed = tuple(
            key.removesuffix("name") for key in after if key.endswith(".name") and after[key] != before.get(key)
        )
        free = {"rounds", "runtime.timeout", "runtime.state_memory_mb", "runtime.update_memory_mb"}
        free |= {"runtime.workers", "runtime.address", "evaluate.divergence"}
        free |= {"quorum", "clients_per_round"} if self.agreement else set()  # the second grows as sites join
        changes = [
            f"{key} was {brief(before.get(key))} and is now {brief(after.get(key))}"
            for key in after | before
            if before.get(key) != after.get(key)
            and key not in free
            and not _is_newer(key, before, stated)
            and (key.endswith(".name") or not key.startswith(renamed))
        ]
        # Other settings give other rows too; say so only where they do not explain it.
        if (self.data, self.preparation) != (stored.data, stored.preparation) and not changes:
            files = [str(after[key]) for key in after if _names_rows(key) and isinstance(after[key], str | list)]
            changes.append(f"the data in {' or '.join(files)} has changed")
        if not renamed:
            edited = changed_files(stored.code, self.code, moves)
            changes += [f"{'the code in ' * path.endswith('.py')}{path} has changed" for path in edited]
        return changes

    def _may_have_moved(self, key: str, old: Path, new: Path) -> bool:
        """True where a digest will show any change."""
        is_rows = _names_rows(key) and self.data["sha256"] is not None
        return old == new or is_rows or any(Path(path).is_relative_to(new) for path in self.code) or is_copy(old, new)


def _names_rows(key: str) -> bool:
    return ".".join(key.split(".")[:2]) in DATA_KEYS


def _is_newer(key: str, before: dict[str, Any], stated: Collection[str]) -> bool:
    """A setting that a later release has added, at its default. If that changes training, a migration fills it in."""
    if key.startswith("data.mappings."):  # it may be stated in a file of its own
        return False
    return key not in stated and not any(f"{key}.".startswith(f"{known}.") for known in before)

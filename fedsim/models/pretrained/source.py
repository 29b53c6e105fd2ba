"""Where a pretrained model comes from: a name on the hub or a folder, pinned to one version."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import Any

from fedsim.common.errors import InputError, SettingError, describe
from fedsim.common.trust import require_trust

_SAMPLED_BYTES = 1 << 16
_FINGERPRINT = "files-"


@dataclass(frozen=True)
class ModelSource:
    """One version of a pretrained model, on the Hugging Face hub or in a folder. `find_source` creates one.

    Args:
        path: The name on the hub, or the folder's absolute path.
        revision: A commit on the hub, or a fingerprint of the folder's files.
    """

    path: str
    revision: str
    """A commit on the hub, or a fingerprint of a folder's files."""

    @staticmethod
    def named(name: str | os.PathLike[str]) -> "ModelSource":
        """Find a model by a name on the hub, or by a folder that may be relative to the working folder."""
        is_folder = os.path.isdir(name) or os.fspath(name).startswith(".")
        return find_source(os.path.abspath(name) if is_folder else os.fspath(name), None)

    @property
    def commit(self) -> str | None:
        """The commit on the hub, or None for a folder."""
        return None if self.revision.startswith(_FINGERPRINT) else self.revision

    def read(self, auto_class: Any, what: str, **options: Any) -> Any:
        """Load one part of the model. Code that ships with a model is never run.

        Args:
            auto_class: A class of transformers that has `from_pretrained`.
            what: The part's name for error messages, such as `tokenizer`.
            **options: Further arguments of `from_pretrained`.

        Raises:
            SettingError: If the part cannot be loaded.
        """
        with _fetching(self.path, what):
            return auto_class.from_pretrained(self.path, revision=self.commit, trust_remote_code=False, **options)

    def config(self, **changes: Any) -> Any:
        """Load the model's configuration, with some values changed."""
        from transformers import AutoConfig

        config = self.read(AutoConfig, "configuration", **changes)
        if getattr(config, "activation_function", None) == "gelu_new":
            config.activation_function = "gelu_pytorch_tanh"  # the same formula in one kernel, not eight
        return config


def find_source(path: str, revision: str | None) -> ModelSource:
    """Find a pretrained model, and pin its version.

    Args:
        path: A name on the Hugging Face hub, or a folder's absolute path.
        revision: A branch, tag or commit, or the fingerprint that a folder must have. None takes the current version.

    Raises:
        SettingError: If the model cannot be found, or a folder's files differ from `revision`.
    """
    require_trust(f"loads the pretrained model {path}")
    if not os.path.isabs(path):
        return ModelSource(path, _commit(path, revision))
    if not Path(path, "config.json").is_file():
        found = "it has no config.json" if os.path.isdir(path) else "there is no such folder"
        is_adapter = Path(path, "adapter_config.json").is_file()
        hint = " It holds an adapter, which belongs in model.init." if is_adapter else ""
        raise SettingError("model.path", f"{path}: {found}.{hint} Name a folder that save_pretrained wrote.")
    fingerprint = _fingerprint(Path(path))
    if revision not in (None, fingerprint):
        raise SettingError(
            "model.revision", f"the files in {path} are not those of {revision}. Restore them, or remove this key."
        )
    return ModelSource(path, fingerprint)


@lru_cache(maxsize=16)
def _commit(name: str, revision: str | None) -> str:
    from transformers.utils.hub import cached_file

    with _fetching(name, "configuration"):
        file = cached_file(name, "config.json", revision=revision)
        if file is None:
            raise FileNotFoundError("it has no config.json")
    return Path(file).parent.name  # the hub's cache keeps a folder for each commit


def _fingerprint(folder: Path) -> str:
    """Hash each file's size and a few samples of its content, because the weights may be many gigabytes."""
    digest = sha256()
    for path in sorted(folder.iterdir()):
        if path.name == "config.json" or path.suffix in (".safetensors", ".bin"):
            size = path.stat().st_size
            digest.update(f"{path.name} {size}".encode())
            with path.open("rb") as file:
                for eighth in range(9):
                    file.seek(max(size - _SAMPLED_BYTES, 0) * eighth // 8)
                    digest.update(file.read(_SAMPLED_BYTES))
    return _FINGERPRINT + digest.hexdigest()[:16]


@contextmanager
def quietly() -> Iterator[None]:
    """Silence the logs and progress bars of transformers, within a `with` block."""
    from transformers.utils import logging as their_logging

    level, had_bars = their_logging.get_verbosity(), their_logging.is_progress_bar_enabled()
    their_logging.set_verbosity(logging.CRITICAL)
    their_logging.disable_progress_bar()
    try:
        yield
    finally:
        their_logging.set_verbosity(level)
        if had_bars:
            their_logging.enable_progress_bar()


@contextmanager
def _fetching(path: str, what: str) -> Iterator[None]:
    """One message in place of the library's reports, progress bars and tracebacks."""
    try:
        with quietly():
            yield
    except InputError:
        raise
    except Exception as error:
        fix = (
            "Save the model and its tokenizer there again."
            if os.path.isabs(path)
            else "Check the name and the network, run `hf auth login` if it is gated, or name a folder that holds it."
        )
        cause = describe(error).rstrip(".")
        raise SettingError("model.path", f"cannot load the {what} of {path} ({cause}). {fix}") from error

"""A map for each encoder into one shared space, and what can be done with them."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fedsim import InputError, Weights
from fedsim.clients.multimodal.gcpa.correction import Recipe, Trainer, correct, unit, untrained
from fedsim.clients.multimodal.gcpa.procrustes import Map, consensus_of, gpa, procrustes
from fedsim.toolkit.data import safe_name
from fedsim.toolkit.options import suggest

FOLDER = "universe"
_MAPS, _CORRECTION = "maps", "correction.safetensors"
_SIMILARITIES_AT_ONCE = 2**22
_PUBLISHED = Recipe()


@dataclass
class Universe:
    """One shared space for several encoders (GCPA, Achara et al. 2026, arXiv:2602.06205).

    Create one with `fit` or `load`. Embeddings are arrays or tensors with one row per item, and results are float64
    tensors.

    Args:
        maps: Each encoder's linear map into the shared space, by name.
        correction: The weights of the shared correction. None gives plain GPA.

    Examples:
        >>> import numpy as np
        >>> from fedsim.clients.multimodal.gcpa import Universe
        >>> text = np.random.default_rng(0).normal(size=(20, 3))
        >>> image = -text[:, [2, 0, 1]]  # the same items, in other coordinates
        >>> universe = Universe.fit({"text": text, "image": image}, recipe=None)
        >>> universe.retrieve("text", text[:3], "image", image).tolist()
        [[0], [1], [2]]
    """

    maps: dict[str, Map]
    correction: Weights | None = None

    @classmethod
    def fit(
        cls, embeddings: Mapping[str, Any], width: int | None = None, recipe: Recipe | None = _PUBLISHED, seed: int = 0
    ) -> "Universe":
        """Align two or more encoders.

        Args:
            embeddings: By encoder, the embeddings of the same items in the same order.
            width: The dimensions of the shared space. By default it is that of the narrowest encoder.
            recipe: The correction's hyperparameters. None leaves the correction out.
            seed: The seed of the correction's training.
        """
        spaces = _matched(embeddings)
        if len(spaces) < 2:
            raise ValueError("a universe needs the embeddings of at least two encoders")
        width = width or min(space.shape[1] for space in spaces.values())
        maps = {name: Map.prepare(space, width) for name, space in spaces.items()}
        rotations = gpa([maps[name].standardised(space) for name, space in spaces.items()])
        maps = {name: own.turned(rotation) for (name, own), rotation in zip(maps.items(), rotations, strict=True)}
        if recipe is None:
            return cls(maps)
        trainer = Trainer([maps[name](space) for name, space in spaces.items()], recipe, seed, {})
        while not trainer.is_done:
            trainer.advance()
        return cls(maps, trainer.state["best"])

    def embed(self, name: str, embeddings: Any, corrected: bool = True) -> Tensor:
        """Map an encoder's embeddings into the shared space.

        Args:
            name: The encoder.
            embeddings: Its embeddings of any items.
            corrected: Whether to apply the correction, which changes directions but not lengths.
        """
        own, rows = self._map(name), _as_matrix(name, embeddings)
        if rows.shape[1] != len(own.mean):
            raise ValueError(f"{name} embeds an item as {len(own.mean)} numbers, and these have {rows.shape[1]}")
        return with_correction(own(rows), self.correction if corrected else None)

    def retrieve(self, source: str, queries: Any, target: str, gallery: Any, top: int = 1) -> Tensor:
        """Find the gallery items most similar to each query, by cosine in the shared space.

        Args:
            source: The encoder of the queries.
            queries: Their embeddings.
            target: The encoder of the gallery.
            gallery: Its embeddings.
            top: The number of results per query.

        Returns:
            Row indices of the gallery, with shape (queries, top), best first.
        """
        blocks = similarities(self.embed(source, queries), self.embed(target, gallery))
        return torch.cat([block.topk(min(top, block.shape[1])).indices for block in blocks])

    def translate(self, source: str, embeddings: Any, target: str) -> Tensor:
        """Estimate the embeddings that the encoder `target` would give for the items that `source` embedded.

        The correction is left out, because it has no inverse.

        Raises:
            ValueError: If the maps are not orthogonal, as under GCCA.
        """
        own = self._map(target)
        if not torch.allclose(own.rotation.T @ own.rotation, torch.eye(len(own.rotation), dtype=torch.float64)):
            raise ValueError("only orthogonal maps can translate; fit the universe with gpa or gcpa")
        return own.back(self.embed(source, embeddings, corrected=False))

    def add(self, name: str, embeddings: Any, anchors: Mapping[str, Any]) -> None:
        """Add an encoder without changing the other maps.

        Args:
            name: The new encoder's name.
            embeddings: Its embeddings of some items.
            anchors: By name, the embeddings of the same items from one or more known encoders.
        """
        if name in self.maps or not anchors:
            raise ValueError(f"{name!r} must be a new name, and `anchors` must hold embeddings of known encoders")
        spaces = _matched({**anchors, name: embeddings})
        consensus = consensus_of([self.embed(other, spaces[other], corrected=False) for other in anchors])
        own = Map.prepare(spaces[name], consensus.shape[1])
        self.maps[name] = own.turned(procrustes(own.standardised(spaces[name]), consensus))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Save the maps and the correction in a folder. Files of the same names are replaced, and other maps stay."""
        (maps := Path(folder, _MAPS)).mkdir(parents=True, exist_ok=True)
        for name, own in self.maps.items():
            save_file(vars(own), maps / f"{safe_name(name)}.safetensors", {"encoder": name})
        if self.correction:
            save_file(self.correction, Path(folder, _CORRECTION))

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "Universe":
        """Open a folder that `save` wrote, or the folder of a run of `gcpa`.

        Raises:
            InputError: If the folder has no maps, or its files do not fit together.
        """
        home = Path(folder, FOLDER) if Path(folder, FOLDER).is_dir() else Path(folder)
        maps = {}
        for path in sorted(Path(home, _MAPS).glob("[!.]*.safetensors")):
            tensors, notes = _read(path)
            width, columns = tensors["axes"].shape if "axes" in tensors and tensors["axes"].ndim == 2 else (0, 0)
            shapes = {"mean": (columns,), "axes": (width, columns), "spreads": (width,), "rotation": (width, width)}
            _check_shapes(path, tensors, shapes)
            maps[notes.get("encoder", path.stem)] = Map(**{name: each.double() for name, each in tensors.items()})
        if len(widths := {len(own.rotation) for own in maps.values()}) != 1:
            found = "maps of several widths" if maps else "no maps"
            raise InputError(f"{home}: it holds {found}. Name the folder of one finished run of gcpa.")
        if not (path := home / _CORRECTION).exists():
            return cls(maps)
        correction, _ = _read(path)
        _check_shapes(path, correction, {name: each.shape for name, each in untrained(widths.pop()).items()})
        return cls(maps, correction)

    def _map(self, name: str) -> Map:
        if name not in self.maps:
            raise ValueError(f"the universe has no encoder {name!r}. {suggest(name, self.maps)}")
        return self.maps[name]


def with_correction(vectors: Tensor, correction: Weights | None) -> Tensor:
    return correct(correction, vectors) * vectors.norm(dim=-1, keepdim=True) if correction else vectors


def similarities(queries: Tensor, gallery: Tensor) -> Iterator[Tensor]:
    """The cosines, for a block of queries at a time."""
    directions = unit(gallery).T
    return (block @ directions for block in unit(queries).split(max(_SIMILARITIES_AT_ONCE // len(gallery), 1)))


def _as_matrix(name: str, embeddings: Any) -> Tensor:
    rows = torch.as_tensor(embeddings, dtype=torch.float64).detach().cpu()
    if rows.ndim != 2 or not rows.numel() or not rows.isfinite().all():
        raise ValueError(f"the embeddings of {name} must be finite, with a row for each item")
    return rows


def _matched(embeddings: Mapping[str, Any]) -> dict[str, Tensor]:
    spaces = {name: _as_matrix(name, rows) for name, rows in embeddings.items()}
    if len(set((counts := {name: len(rows) for name, rows in spaces.items()}).values())) > 1:
        raise ValueError(f"every encoder must embed the same items in one order, but their rows number {counts}")
    return spaces


def _read(path: Path) -> tuple[Weights, dict[str, str]]:
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name).clone() for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path}: not a whole, readable .safetensors file ({error}). Copy it again.") from None


def _check_shapes(path: Path, tensors: Weights, shapes: Mapping[str, tuple[int, ...]]) -> None:
    if {name: tensor.shape for name, tensor in tensors.items()} != shapes:
        raise InputError(f"{path}: it does not belong to this universe. Remove it, or copy it again from the run.")

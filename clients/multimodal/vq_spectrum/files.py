"""Reading a codebook from a checkpoint or an array file."""

import re
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fedsim import InputError
from fedsim.toolkit.data import Reading, read_npy
from fedsim.toolkit.options import suggest

SUFFIXES = (".safetensors", ".npy")
MAX_VALUES, MAX_DIMENSIONS = 2**28, 8192
_USUAL_NAME = re.compile(r"codebook|quantiz.*embed", re.IGNORECASE)


def read_codebook(path: Path, tensor: str | None = None) -> Tensor:
    """Read a codebook. In a checkpoint it is `tensor`, or else the only matrix, or the one named like a codebook."""
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"{path}: a codebook is a .safetensors or .npy file. Save it with numpy.save.")
    if path.suffix.lower() == ".npy":
        array = read_npy(path, Reading()).x
        assert isinstance(array, np.ndarray)
        check_shape(str(path), array.shape)
        return torch.from_numpy(array.astype("float64"))
    try:
        with safe_open(path, "pt") as file:
            shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
            name = _choose(path, shapes, tensor)
            check_shape(f"{path}, tensor {name!r}", shapes[name])
            codebook: Tensor = file.get_tensor(name).double()
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path}: not a whole, readable .safetensors file ({error}). Save it again.") from None
    if not codebook.isfinite().all():
        raise InputError(f"{path}: the tensor {name!r} holds NaN or infinity. Name an earlier checkpoint.")
    return codebook


def check_shape(origin: str, shape: tuple[int, ...]) -> None:
    if len(shape) != 2 or min(shape) < 2:
        raise InputError(f"{origin}: its shape is {shape}. Give a row for each code, with at least 2 rows and columns.")
    if shape[0] * shape[1] > MAX_VALUES or shape[1] > MAX_DIMENSIONS:
        raise InputError(
            f"{origin}: its shape is {shape}, and the limits are {MAX_DIMENSIONS:,} columns and {MAX_VALUES:,} values. "
            "Give a row for each code, or a sample of the codes."
        )


def _choose(path: Path, shapes: dict[str, tuple[int, ...]], wanted: str | None) -> str:
    matrices = [name for name, shape in shapes.items() if len(shape) == 2]
    if wanted is not None:
        if wanted not in shapes:
            raise InputError(f"{path}: it has no tensor {wanted!r}. {suggest(wanted, matrices[:40])}")
        return wanted
    if not matrices:
        raise InputError(f"{path}: none of its tensors is a matrix. Save the codebook with a row for each code.")
    likely = [name for name in matrices if _USUAL_NAME.search(name)] or matrices
    if len(likely) > 1:
        raise InputError(
            f"{path}: {len(likely)} tensors could be the codebook. Name one in the option `tensor`. "
            f"{suggest('', likely[:20])}"
        )
    return likely[0]

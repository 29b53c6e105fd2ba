"""The spectrum report, and a client that makes it for codebooks that exist already."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from fedsim import AsWritten, Chart, Client, ClientData, Exhibit, InputError, Note, Parts, Reply, Rows, Table
from fedsim.clients.multimodal.vq_spectrum.files import SUFFIXES, check_shape, read_codebook
from fedsim.clients.multimodal.vq_spectrum.spectrum import Spectrum, overlap
from fedsim.toolkit.data import PATH

SPECTRUM = "spectrum.csv"
_FOLDER, _DRAWN_AT_MOST = "spectra", 8


def spectrum_table(spectra: Mapping[str, Spectrum]) -> Table:
    rows = [
        (name, number, value, held)
        for name, spectrum in spectra.items()
        for number, (value, held) in enumerate(zip(spectrum.values, spectrum.variance_held, strict=True), start=1)
    ]
    headers = ("vectors", "direction", "singular_value", "variance_held")
    return Table("", dict(zip(headers, zip(*rows, strict=True), strict=True)))


def spectrum_chart(spectra: Mapping[str, Spectrum]) -> Chart:
    length = max(len(spectrum.values) for spectrum in spectra.values())
    columns: dict[str, Any] = {"direction": range(1, length + 1)}
    for name, spectrum in list(spectra.items())[:_DRAWN_AT_MOST]:
        shares = (spectrum.values / spectrum.values[0]).clamp(min=1e-8).tolist()
        columns[name] = shares + [None] * (length - len(shares))
    caption = "Singular values about the mean, as shares of the largest. A steep fall is a collapse."
    return Chart("Spectrum", columns, caption, log=True)


def in_words(spectrum: Spectrum) -> str:
    return (
        f"an effective rank of {spectrum.effective_rank:.1f} out of {len(spectrum.values)}, "
        f"with 99% of the variance in {spectrum.directions(0.99)} of those directions"
    )


class CodebookReport(Client):
    """Trains nothing. Each file is a codebook, or else the rows of an array are the codes of one."""

    default_model = "none"
    stands_alone = True
    as_written = AsWritten(files=SUFFIXES)
    outputs = (_FOLDER,)

    def __init__(
        self, tensor: Annotated[str | None, Field(description="The codebook's name, in a file of several.")] = None
    ) -> None:
        self.tensor = tensor

    def defaults(self) -> dict[str, Any]:
        return {"rounds": 1, "data.test": 0}

    def check(self, rows: Rows) -> None:
        self._codebooks(rows)

    def work(self, instruction: Parts, state: Parts, data: ClientData) -> Reply:
        state["found"] = {
            name: {"codes": len(codes), "dimensions": codes.shape[1], "values": Spectrum.of(codes).values}
            | {"penalty": float(overlap(codes))}
            for name, codes in self._codebooks(data.train).items()
        }
        return Reply({}, len(data.train))

    def measure(self, instruction: Parts, state: Parts, data: ClientData) -> dict[str, float]:
        metrics = [spectrum.figures() for spectrum in _spectra(state).values()]
        return {name: fmean(own[name] for own in metrics) for name in (metrics[0] if metrics else ())}

    def exhibits(self, instruction: Parts, state: Parts, data: ClientData) -> Sequence[Exhibit]:
        if not (spectra := _spectra(state)):
            return []
        name = min(spectra, key=lambda name: spectra[name].effective_rank)
        subject = "The codebook" if len(spectra) == 1 else f"Of {len(spectra)} codebooks the lowest, {name},"
        story = f"{subject} has {in_words(spectra[name])}. A high rank alone proves little: random codes have one."
        return [Note(story, conclusion=True), _summary(state), spectrum_chart(spectra)]

    def export(self, instruction: Parts, state: Parts, data: ClientData, folder: Path) -> None:
        if spectra := _spectra(state):
            own = data.own_folder(folder / _FOLDER)
            spectrum_table(spectra).write_csv(own / SPECTRUM)
            _summary(state).write_csv(own / "codebooks.csv")

    def _codebooks(self, rows: Rows) -> dict[str, Tensor]:
        cells = rows.cells
        if cells.table.has_arrays:
            check_shape(cells.origin, tuple(rows.x.shape))
            return {"codebook": rows.x[:].to(torch.float64)}
        if PATH not in cells:
            raise InputError(f"{cells.origin}: it is a table. Name a .safetensors or .npy file, or a folder of them.")
        names = cells.texts("file" if "file" in cells else PATH)
        return {name: read_codebook(path, self.tensor) for name, path in zip(names, cells.paths(), strict=True)}


def _spectra(state: Parts) -> dict[str, Spectrum]:
    return {name: Spectrum(found["values"]) for name, found in state.get("found", {}).items()}


def _summary(state: Parts) -> Table:
    rows = [
        {"codebook": name, "codes": found["codes"], "dimensions": found["dimensions"]}
        | Spectrum(found["values"]).figures()
        | {"penalty": found["penalty"]}
        for name, found in state["found"].items()
    ]
    return Table("Codebooks", {key: [row[key] for row in rows] for key in rows[0]}, "The penalty is R, unweighted.")

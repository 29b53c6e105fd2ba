"""Training a quantised autoencoder with the codebook penalty of Zhang et al. 2026."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from safetensors.torch import save_file
from torch import Tensor, nn

from fedsim import (
    AsWritten,
    Client,
    ClientData,
    Exhibit,
    Images,
    Note,
    Parts,
    Round,
    Rows,
    SettingError,
    Weights,
)
from fedsim.clients.multimodal.vq_spectrum.pixels import check_pixels, in_blocks, refuse_normalizing, save_sheet
from fedsim.clients.multimodal.vq_spectrum.quantizer import Quantized, Quantizer
from fedsim.clients.multimodal.vq_spectrum.report import SPECTRUM, in_words, spectrum_chart, spectrum_table
from fedsim.clients.multimodal.vq_spectrum.spectrum import Spectrum, correlation, overlap

_FOLDER = "autoencoder"
_PENALTIES = {"spectrum": overlap, "correlation": correlation}
_LATENTS_AT_MOST, _SHOWN = 2**16, 8
_CODEBOOK, _LATENTS = "codebook", "encoder outputs"


class CodebookClient(Client):
    """L1 + commitment + weight * R. The authors' code counts the commitment twice; here it counts once.

    The model is any network that returns its input's shape and holds one `Quantizer`.
    """

    default_model = "vq-autoencoder"
    stands_alone = True
    as_written = AsWritten()
    outputs = (_FOLDER,)

    def __init__(
        self,
        weight: Annotated[float, Field(ge=0, description="λ, the weight of the penalty.")] = 1e-3,
        form: Annotated[
            Literal["spectrum", "correlation"], Field(description="`correlation` decorrelates the columns instead.")
        ] = "spectrum",
        commitment: Annotated[float, Field(ge=0, description="The weight of the commitment loss.")] = 1.0,
    ) -> None:
        self.weight, self.form, self.commitment = weight, form, commitment

    def setup(self) -> None:
        refuse_normalizing(self.model)
        found = [name for name, layer in self.model.module.named_modules() if isinstance(layer, Quantizer)]
        if len(found) > 1 or (self.weight and not found):
            fix = "Give it one" if found else "Give it one, or set client.weight to 0"
            raise SettingError("model", f"it has {len(found)} layers of the class Quantizer. {fix}.")
        self._quantizer_name = found[0] if found else None
        prefix = f"{self._quantizer_name}.codebook."
        self._codebook_names = {name: name.removeprefix(prefix) for name in self.model.names if name.startswith(prefix)}
        if self.weight and not self._codebook_names.keys() & set(self.model.parameters):
            raise SettingError(
                "client.weight", "the codebook takes no gradient, so the penalty would do nothing. Set it to 0."
            )

    def defaults(self) -> dict[str, Any]:
        return {"data.normalize": False}

    def check(self, rows: Rows) -> None:
        check_pixels(rows)
        with torch.no_grad():
            shape = self.predict(self.model.initial_weights(), rows.x[:1]).shape
        if shape != rows.x[:1].shape:
            raise SettingError("model", f"it returns shape {tuple(shape[1:])} for an image. Return the image's shape.")

    def loss(self, weights: Weights, batch: Rows, instruction: Parts, state: Parts) -> Tensor:
        with self._watching(self._quantizer_name) as seen:
            error = (self.predict(weights, batch.x) - batch.x).abs().flatten(1).mean(dim=1)
        return error + self.commitment * sum(_by_image(quantized, len(error)) for _, quantized in seen)

    def penalty(self, weights: Weights, instruction: Parts, state: Parts) -> Tensor | None:
        return self.weight * _PENALTIES[self.form](self._codebook(weights)) if self.weight else None

    @torch.no_grad()
    def score(self, weights: Weights, rows: Rows) -> dict[str, float]:
        """`loss` is the mean absolute error of a pixel, and `usage` the share of the codes that these rows use.

        `used_rank` is the effective rank of those codes alone: the penalty can also spread codes that nothing uses.
        """
        if not rows:
            return {} if self._quantizer_name is None else Spectrum.of(self._codebook(weights)).figures()
        absolute = squared = 0.0
        used: set[int] = set()
        for x in in_blocks(rows):
            with self._watching(self._quantizer_name) as seen:
                error = (self._reconstructed(weights, x) - x).double()
            absolute, squared = absolute + float(error.abs().sum()), squared + float(error.square().sum())
            used.update(code for _, quantized in seen for code in quantized.codes.unique().tolist())
        values = rows.x.numel()
        metrics = {"loss": absolute / values, "psnr": 10 * math.log10(values / squared) if squared else math.inf}
        if self._quantizer_name is not None:
            codebook = self._codebook(weights)
            metrics |= Spectrum.of(codebook).figures() | {"usage": len(used) / len(codebook)}
            return metrics | {"used_rank": Spectrum.of(codebook[sorted(used)]).effective_rank}
        latents = self._spectra(weights, rows).get(_LATENTS)
        return metrics | (latents.figures() if latents else {})

    def exhibits_of_all(self, round: Round) -> Sequence[Exhibit]:
        if self._quantizer_name is None or not round.weights:
            return []
        penalty = f"the {self.form} penalty at {self.weight:g}" if self.weight else "no penalty"
        story = f"With {penalty}, the codebook has {in_words(Spectrum.of(self._codebook(round.weights)))}."
        return [
            Note(f"{story} Read that beside used_rank and psnr: unused codes count towards it too.", conclusion=True)
        ]

    @torch.no_grad()
    def exhibits(self, instruction: Parts, state: Parts, data: ClientData) -> Sequence[Exhibit]:
        weights, rows = self.begin(instruction, state), data.judged or data.train
        x, spectra = rows.x[:4], self._spectra(weights, rows)
        pairs = torch.cat([x, self._reconstructed(weights, x)], dim=2).mean(dim=1)  # in one panel, they share a scale
        grey = {f"image {number}": pair for number, pair in enumerate(pairs, start=1)}
        caption = f"Each image's brightness, above its reconstruction's. {_FOLDER}/reconstructions.png has the colours."
        return [*([spectrum_chart(spectra)] if spectra else []), Images("Reconstructions", grey, caption)]

    @torch.no_grad()
    def export(self, instruction: Parts, state: Parts, data: ClientData, folder: Path) -> None:
        weights, rows = self.begin(instruction, state), data.judged or data.train
        own = data.own_folder(folder / _FOLDER)
        whole = self.model.module.state_dict() | {name: weights[name] for name in self.model.names}
        save_file({name: tensor.contiguous().clone() for name, tensor in whole.items()}, own / "weights.safetensors")
        if self._quantizer_name is not None:
            save_file({_CODEBOOK: self._codebook(weights).contiguous()}, own / "codebook.safetensors")
        if spectra := self._spectra(weights, rows):
            spectrum_table(spectra).write_csv(own / SPECTRUM)
        x = rows.x[:_SHOWN]
        save_sheet([x, self._reconstructed(weights, x)], own / "reconstructions.png")

    def _reconstructed(self, weights: Weights, x: Tensor) -> Tensor:
        return self.predict(self.model.visit(weights), self.model.visit(x)).cpu().clamp(0, 1)

    def _codebook(self, weights: Weights) -> Tensor:
        own = {inner: weights[name] for name, inner in self._codebook_names.items()}
        codebook: Tensor = torch.func.functional_call(
            self.model.module.get_submodule(f"{self._quantizer_name}.codebook"), own, ()
        )
        return codebook

    def _spectra(self, weights: Weights, rows: Rows) -> dict[str, Spectrum]:
        """The spectra of the codebook and its inputs. Without a quantizer, the inputs are the output of `encoder`."""
        spectra = {} if self._quantizer_name is None else {_CODEBOOK: Spectrum.of(self._codebook(weights))}
        has_encoder = isinstance(getattr(self.model.module, "encoder", None), nn.Module)
        latents: list[Tensor] = []
        for x in in_blocks(rows):
            with self._watching(self._quantizer_name or ("encoder" if has_encoder else None)) as seen:
                self._reconstructed(weights, x)
            latents += [(given if self._quantizer_name else made.movedim(1, -1)).flatten(0, -2) for given, made in seen]
            if not latents or sum(map(len, latents)) >= _LATENTS_AT_MOST:
                break
        return spectra | ({_LATENTS: Spectrum.of(torch.cat(latents))} if latents else {})

    @contextmanager
    def _watching(self, layer: str | None) -> Iterator[list[tuple[Tensor, Any]]]:
        """Collects a layer's inputs and outputs, so that the network itself need only return images."""
        seen: list[tuple[Tensor, Any]] = []
        if layer is None:
            yield seen
            return
        watched = self.model.module.get_submodule(layer)
        with watched.register_forward_hook(lambda _, inputs, output: seen.append((inputs[0], output))):
            yield seen


def _by_image(quantized: Quantized, images: int) -> Tensor:
    """Each image's commitment loss, even if the network has folded an image's positions into the batch."""
    return quantized.commitment.reshape(images, -1).mean(dim=1)

"""The client `vq-prior`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedsim import AsWritten, Client, ClientData, Exhibit, Images, Parts, Rows, SettingError, Weights
from fedsim.clients.multimodal.vq_spectrum.pixels import check_pixels, in_blocks, refuse_normalizing, save_sheet
from fedsim.clients.multimodal.vq_spectrum.prior import Prior
from fedsim.toolkit.randomness import stream

_FOLDER, _SIDE_OF_SHEET, _SHOWN = "prior", 8, 4


class PriorClient(Client):
    """The second stage of a generator of images: maximum likelihood of their codes under a `Prior`."""

    default_model = "vq-prior"
    stands_alone = True
    as_written = AsWritten()
    outputs = (_FOLDER,)

    def setup(self) -> None:
        if not isinstance(self.model.module, Prior):
            raise SettingError("model", "this client trains a prior. Write {name: vq-prior, autoencoder: FOLDER}.")
        refuse_normalizing(self.model)

    def defaults(self) -> dict[str, Any]:
        return {"data.normalize": False, "runtime.vectorize": False}  # torch cannot batch a GRU over clients

    def check(self, rows: Rows) -> None:
        check_pixels(rows)

    def loss(self, weights: Weights, batch: Rows, instruction: Parts, state: Parts) -> Tensor:
        return self.predict(weights, batch.x)

    @torch.no_grad()
    def score(self, weights: Weights, rows: Rows) -> dict[str, float]:
        if not rows:
            return {}
        visiting = self.model.visit(weights)
        losses = [self.predict(visiting, self.model.visit(x)).cpu() for x in in_blocks(rows)]
        return {"loss": float(torch.cat(losses).double().mean())}

    def exhibits(self, instruction: Parts, state: Parts, data: ClientData) -> Sequence[Exhibit]:
        images = self._samples(instruction, state, data)[:_SHOWN]
        grey = {f"sample {number}": image.mean(dim=0) for number, image in enumerate(images, start=1)}
        return [Images("Generated images", grey, f"Their brightness. {_FOLDER}/samples.png has more, in colour.")]

    def export(self, instruction: Parts, state: Parts, data: ClientData, folder: Path) -> None:
        lines = self._samples(instruction, state, data).split(_SIDE_OF_SHEET)
        save_sheet(lines, data.own_folder(folder / _FOLDER) / "samples.png")

    def _samples(self, instruction: Parts, state: Parts, data: ClientData) -> Tensor:
        def draw(prior: Any) -> Tensor:
            images: Tensor = prior.sample(_SIDE_OF_SHEET**2, stream(data.seed, "samples", data.client))
            return images.cpu()

        return self.model.as_module(self.model.visit(self.begin(instruction, state)), draw)

"""A ResNet as the vision tower of a LLaVA model. Importing this lets transformers load the demos' models."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pixel_unshuffle
from transformers import AutoConfig, AutoModel, ResNetConfig, ResNetModel
from transformers.modeling_outputs import BaseModelOutputWithPooling

from fedsim.clients.multimodal.digit_demos import TOWER_TYPE


class ResNetTowerConfig(ResNetConfig):
    model_type = TOWER_TYPE
    hidden_size: int = 1024
    cells: int = 1
    """The image is cut into this many parts a side, and the network sees each alone."""


class ResNetTower(ResNetModel):
    """A ResNet that gives four standardised tokens, each from 2 x 2 positions of its last feature map."""

    config_class = ResNetTowerConfig

    def __init__(self, config: ResNetTowerConfig) -> None:
        super().__init__(config)
        self.register_buffer("centre", torch.zeros(4, config.hidden_size))
        self.register_buffer("spread", torch.ones(config.hidden_size))

    def forward(self, pixel_values: Tensor, **_: Any) -> Any:
        cells = self.config.cells
        parts = pixel_values.unflatten(3, (cells, -1)).unflatten(2, (cells, -1)).permute(0, 2, 4, 1, 3, 5)
        maps = self.encoder(self.embedder(parts.flatten(0, 2))).last_hidden_state
        tokens = pixel_unshuffle(maps, 2).flatten(2).mT.reshape(len(pixel_values), -1, self.config.hidden_size)
        tokens = (tokens - self.get_buffer("centre")) / self.get_buffer("spread")
        return BaseModelOutputWithPooling(tokens, hidden_states=(tokens,))


AutoConfig.register(TOWER_TYPE, ResNetTowerConfig, exist_ok=True)
AutoModel.register(ResNetTowerConfig, ResNetTower, exist_ok=True)

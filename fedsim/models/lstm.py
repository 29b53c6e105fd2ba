"""A character model for the task `next-character`."""

from typing import Annotated

from pydantic import Field
from torch import Tensor, nn

from fedsim.common.errors import SettingError
from fedsim.scenario.schema import Count


class CharacterLstm(nn.Module):
    """The defaults are those of the Shakespeare model of McMahan et al. 2017."""

    def __init__(
        self,
        task: str,
        outputs: int,
        embedding: Annotated[Count, Field(description="Values for each character.")] = 8,
        width: Annotated[Count, Field(description="Of each layer.")] = 256,
        layers: Annotated[Count, Field(description="How many LSTM layers there are.")] = 2,
    ) -> None:
        super().__init__()
        if task != "next-character":
            raise SettingError("model", "lstm predicts characters. Set data.task to next-character, or use mlp.")
        self.embedding = nn.Embedding(outputs, embedding)
        self.lstm = nn.LSTM(embedding, width, layers, batch_first=True)
        self.head = nn.Linear(width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        scores: Tensor = self.head(self.lstm(self.embedding(x))[0])
        return scores

"""Under differential privacy no site may be asked, so the server answers the queries on rows that no site holds."""

from collections.abc import Callable

import numpy as np
import torch

from fedsim import ClientData, Round, Rows, SettingError
from fedsim.clients.explaining.layout import Layout
from fedsim.clients.explaining.reasons import typical_inputs

_MADE_UP_ROWS = 512


class PublicRows(ClientData):
    """The rows of `data.server`, or else made-up ones, which have no labels and so cannot check a table."""

    def __init__(self, round: Round, layout: Layout) -> None:
        self._rng: Callable[[str], np.random.Generator] = round.rng
        self.train = round.data or made_up_rows(layout, round.rng("made-up rows"), round.dtype)
        self.test = round.data or self.train.take(np.empty(0, np.int64))

    def rng(self, purpose: str) -> np.random.Generator:
        return self._rng(purpose)


def require_public_rows(round: Round, layout: Layout) -> None:
    if round.data is None and len(layout.columns) < layout.count:
        raise SettingError(
            "privacy.level",
            "the sites' tables would fall outside its epsilon, so the server must explain the model, and it can make "
            "up rows only for a table without text. Give it rows in data.server, or remove privacy.level.",
        )


def made_up_rows(layout: Layout, rng: np.random.Generator, dtype: torch.dtype) -> Rows:
    """Each column takes its typical values at random. They follow from the preparation, which is public."""
    columns = [rng.choice(typical_inputs(column), _MADE_UP_ROWS) for column in layout.columns.values()]
    return Rows(torch.from_numpy(np.hstack(columns)).to(dtype), torch.zeros(_MADE_UP_ROWS, dtype=torch.int64))

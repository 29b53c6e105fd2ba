"""The features of a model that reads tokens: the words of its tokenizer, which every site shares."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from fedsim import Floor, Preprocessor
from fedsim.clients.explaining.layout import Layout
from fedsim.clients.explaining.tables import Array, Inputs
from fedsim.toolkit.pretrained import PADDING, Encoder

_NO_WORD = -1
_TEXT_LENGTH = 3.0
"""As for hashed words, so that the surrogate's settings suit both."""


class TokenLayout(Layout):
    """The surrogate sees which words a row has. A word is removed by taking its tokens out of the row."""

    def __init__(self, preparation: Preprocessor, encoder: Encoder) -> None:
        self._words, self._word_of, self._filler = _vocabulary(encoder)
        super().__init__(preparation.model_copy(update={"shape": [len(self._words)]}))
        self.is_word[:] = True

    def inputs(self, x: Tensor, least_rows: int = 1) -> Inputs:
        """A sparse matrix of words. Everyone knows the tokenizer's words, so a rare one must get no weight at all."""
        bags = self._bags(x)
        lengths = np.sqrt(bags.sum(axis=1, dtype=np.float32)).clip(min=1)
        if least_rows > 1:  # copies of one text are no crowd to hide in
            bags = bags * (self._bags(x.unique(dim=0)).sum(axis=0) >= least_rows)
        return (bags * (_TEXT_LENGTH / lengths)[:, None]).tocsr()

    def without_exceptions(self, x: Tensor, floor: Floor) -> Tensor:
        """The model reads the whole text, and `inputs` hides the rare words from the surrogate."""
        if floor.min_count > 1 and floor.are_rare(self._bags(x.unique(dim=0)).sum(axis=0)).any():
            floor.withhold("the importance of a rare word")
        return x

    def magnitudes(self, x: Tensor) -> Array:
        return np.asarray(self._bags(x).toarray(), np.float64)

    def signs(self, x: Tensor) -> Array:
        return self.magnitudes(x)

    def keeping(self, x: Tensor, kept: Array) -> Tensor:
        ids, words = x[:, 0].numpy(), self._words_in(x)
        stays = (ids != PADDING) & ((words == _NO_WORD) | np.take_along_axis(kept, words, axis=1))
        rows = np.stack([np.where(stays, ids, PADDING), x[:, 1].numpy() * stays], axis=1)
        rows = np.take_along_axis(rows, np.argsort(~stays, axis=1, kind="stable")[:, None], axis=2)
        rows[~stays.any(axis=1), 0, 0] = self._filler
        return torch.from_numpy(rows)

    def word(self, feature: int) -> str:
        return self._words[feature]

    def name(self, feature: int, word: str | None = None) -> str:
        return self._words[feature]

    def _words_in(self, x: Tensor) -> Array:
        ids = x[:, 0].numpy()
        return np.where(ids == PADDING, _NO_WORD, self._word_of[ids])

    def _bags(self, x: Tensor) -> Inputs:
        from scipy.sparse import csr_array

        words = self._words_in(x)
        rows, indices = np.nonzero(words != _NO_WORD)
        return csr_array((np.ones(len(rows), bool), (rows, words[rows, indices])), (len(x), self.count))


@lru_cache(maxsize=4)
def _vocabulary(encoder: Encoder) -> tuple[list[str], Array, int]:
    """The words, each token's word, and the token of an empty text. Tokens that read alike are one word."""
    texts = encoder.vocabulary()
    indices = {word: index for index, word in enumerate(dict.fromkeys(filter(None, texts)))}
    word_of = np.array([indices.get(text, _NO_WORD) for text in texts])
    return list(indices), word_of, encoder.encode_texts([[""]])[0].ids[0]

"""The trees as a model that grows with each round."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fedsim import Model, Preprocessor, SettingError, Weights
from fedsim.clients.trees.columns import MOST_BINS, Binning, category_starts, columns_of

NEVER = 2e38
"""A threshold that no number reaches. Numbers are clipped to half of it."""
_GAP = 3e38

_INDICES = "roots", "splits", "left", "input", "set", "category_bins"
_NUMBERS = "threshold", "value", "gain", "cover", "rows"


class Ensemble(Model):
    """Sums the leaves that a row reaches. The nodes of all the trees lie in flat tensors:

    - `roots` has a row for each round, with the root of each output's tree.
    - `splits` has a row for each round, with its number of splits at each level.
    - `left` is a node's left child, and its right child is the next node. A leaf is its own child.
    - `input` is the column that it tests, plus the number of columns if missing values go right.
    - A number goes right from `threshold` on. A category goes right if `sets[set + its bin]` is true.
    - `category_bins` has the bin of each category. Bin 0 holds missing and rare categories, and always goes left.
    - `value` is what a leaf adds. `gain`, `cover` and `rows` describe the node's training rows.

    `apply` has no branch that depends on a tensor's values, so it can be traced.
    """

    grows = True

    def __init__(self, preparation: Preprocessor) -> None:
        is_one_label = preparation.task in ("classification", "regression") and not preparation.targets
        if preparation.form or not (is_one_label or preparation.follow_up):
            raise SettingError(
                "data",
                "trees predict one class, one number or the time to an event, from a table or arrays. Give that.",
            )
        if preparation.follow_up and preparation.follow_up.intervals:
            raise SettingError("data.intervals", "trees fit the Cox loss, which needs none. Remove it.")
        self.columns = columns = columns_of(preparation)
        self._counts = [len(column.categories or ()) for column in columns]
        self.set_size = min(max(self._counts), MOST_BINS) + 1
        self.sign = -1 if len(preparation.classes) == 2 and preparation.positive == 0 else 1
        """Of two classes, the trees give the log-odds of the positive one, which may be the first."""
        self.margins = len(preparation.classes) if len(preparation.classes) > 2 else 1
        """How many trees a round adds."""

    def init(self) -> Weights:
        empty = {name: torch.zeros(0, dtype=torch.int32) for name in _INDICES}
        return empty | {name: torch.zeros(0) for name in _NUMBERS} | {"sets": torch.zeros(0, dtype=torch.bool)}

    def before_any_tree(self, binning: Binning) -> Weights:
        """The tensors that precede the first tree. The first set is empty, for the nodes that test no category."""
        kinds = zip(binning.tables, binning.is_categorical, strict=True)
        tables = [torch.from_numpy(table) if is_categorical else torch.zeros(1) for table, is_categorical in kinds]
        return {"category_bins": torch.cat(tables), "sets": torch.zeros(self.set_size, dtype=torch.bool)}

    def apply(self, weights: Mapping[str, Tensor], x: Tensor) -> Tensor:
        return self.outputs_of(self.sum_of_leaves(weights, x)).to(x.dtype)

    def outputs_of(self, margins: Tensor) -> Tensor:
        """Turn margins into the outputs that the task takes, which for two classes are two logits."""
        if len(self.preparation.classes) != 2:
            return margins
        return torch.cat([torch.zeros_like(margins), margins][:: self.sign], dim=1)

    def sum_of_leaves(self, weights: Mapping[str, Tensor], x: Tensor, first_round: int = 0) -> Tensor:
        """For each row and margin, in float64. Leaves lie on a binary grid, so any order gives the same sum."""
        roots = weights["roots"][first_round:]
        if not roots.shape[0]:
            return x.new_zeros(x.shape[0], self.margins, dtype=torch.float64)
        inputs, thresholds = self._inputs(weights, x.flatten(1).float()), weights["threshold"].float()
        nodes = roots.reshape(1, -1).expand(x.shape[0], -1).contiguous()

        def of_nodes(table: Tensor, indices: Tensor) -> Tensor:
            return table.index_select(0, indices.flatten()).view(-1, roots.numel())

        tested = weights["input"].long()
        for _ in range(weights["splits"].shape[1]):
            values = inputs.gather(1, of_nodes(tested, nodes))
            goes_right = values >= of_nodes(thresholds, nodes)
            if self.set_size > 1:
                entries = of_nodes(weights["set"], nodes) + values.clamp(0, self.set_size - 1).int()
                goes_right = goes_right | of_nodes(weights["sets"], entries)
            nodes = of_nodes(weights["left"], nodes) + goes_right.int()
        return of_nodes(weights["value"], nodes).double().view(-1, *roots.shape).sum(dim=1)

    def _inputs(self, weights: Mapping[str, Tensor], x: Tensor) -> Tensor:
        """Each column twice, with missing values below all numbers and then above. A category becomes its bin."""
        is_gap, x = x.isnan(), x.clamp(-NEVER / 2, NEVER / 2)
        low, high = x.masked_fill(is_gap, -_GAP), x.masked_fill(is_gap, _GAP)
        if self.set_size > 1:
            counts, starts = x.new_tensor(self._counts), torch.tensor(category_starts(self.columns)[:-1].tolist())
            entries = starts + torch.where((low >= 0) & (low < counts), low + 1, 0).long()
            low = torch.where(counts > 0, weights["category_bins"][entries].float(), low)
        return torch.cat([low, high], dim=1)

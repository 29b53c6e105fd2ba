"""The C-index. In a survival task, `rows.y` has each row's time and then its event as 0 or 1."""

from fedsim.tasks.concordance import concordant_pairs

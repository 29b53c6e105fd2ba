"""Dicts of tensors."""

from fedsim.common.parts import (
    apply_change,
    as_change,
    as_part,
    as_rows,
    change_dtype,
    clip_rows,
    corner,
    form,
    from_vector,
    map_tensors,
    own,
    padded,
    part_bytes,
    tensors_sha256,
)
from fedsim.core.low_rank import weighted_sum
from fedsim.core.spill import by_columns

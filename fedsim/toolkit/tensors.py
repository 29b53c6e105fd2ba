"""Dicts of tensors, and keyed randomness."""

from fedsim.common.parts import (
    Shapes,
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
    sliced,
    tensors_sha256,
)
from fedsim.common.randomness import forward_pass, keyed_globals, stream
from fedsim.core.low_rank import weighted_sum
from fedsim.core.spill import by_columns

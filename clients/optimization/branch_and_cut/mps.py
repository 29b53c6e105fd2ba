"""MPS files. HiGHS reads them, and what it would skip with a warning is refused."""

import re
import tempfile
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from fedsim import InputError
from fedsim.clients.optimization.branch_and_cut.problem import FLOOR, Cuts, Problem
from fedsim.clients.optimization.branch_and_cut.simplex import load_highspy
from fedsim.toolkit.data import read_utf8
from fedsim.toolkit.options import brief

MOST_BYTES = 20 * 1024**2
_HARMLESS = re.compile(r"switching to fixed format|inconsistent bounds|\|values?\| in .*: ignored", re.IGNORECASE)


def read_mps(path: str | Path, cut_rows: str | None = None) -> Problem:
    """Read a mixed-integer linear program from an MPS file. It needs the extra `mps`.

    Args:
        path: A free or fixed MPS file, which may be gzipped.
        cut_rows: A pattern such as `cut_*`. The rows whose names match become the pool of cuts.

    Raises:
        InputError: If the file is malformed, too large or not linear, or has no integer variable.
    """
    content = read_utf8(path := Path(path), None)
    if len(content) > MOST_BYTES:
        raise InputError(
            f"{path}: it is over {MOST_BYTES // 1024**2} MB, which is too much here. Use a smaller instance."
        )
    lines = [line.decode() for line in content.splitlines()]
    model = _parsed(path, lines)
    program, kinds = model.lp_, load_highspy().HighsVarType
    is_plain = all(kind in (kinds.kContinuous, kinds.kInteger) for kind in program.integrality_)
    if model.hessian_.dim_ or not is_plain:
        raise InputError(f"{path}: it has quadratic terms or semi-continuous variables. Give a linear program.")
    if kinds.kInteger not in program.integrality_:
        raise InputError(
            f"{path}: it has no integer variable to branch on. Put some between INTORG and INTEND markers."
        )
    entries = program.a_matrix_
    matrix = sparse.csc_array((entries.value_, entries.index_, entries.start_), (program.num_row_, program.num_col_))
    numbers = program.row_lower_, program.row_upper_, program.col_lower_, program.col_upper_
    row_lower, row_upper, lower, upper = (np.array(each, float) for each in numbers)
    problem = Problem(
        np.array(program.col_cost_),
        matrix.astype(float).tocsr(),
        row_lower,
        row_upper,
        lower,
        upper,
        np.array([kind == kinds.kInteger for kind in program.integrality_]),
        tuple(program.col_names_),
        program.sense_ == load_highspy().ObjSense.kMaximize,
        program.offset_,
    )
    if len(problem.names) != len(lower):
        raise InputError(f"{path}: a column appears in two places. Put its lines together.")
    _refuse_stray_bounds(path, lines, problem)
    return problem if cut_rows is None else _with_pool(path, problem, program.row_names_, cut_rows)


def _parsed(path: Path, lines: list[str]) -> Any:
    end = next((number for number, line in enumerate(lines, 1) if line.strip().upper() == "ENDATA"), None)
    if end is None:
        raise InputError(f"{path}: there is no ENDATA line, so it is truncated or not MPS. Save it again as MPS.")
    for number, line in enumerate(lines[end:], end + 1):
        if line.strip(" \t\x1a") and not line.startswith("*"):
            raise InputError(f"{path}, line {number}: there is more after ENDATA. Keep one model in a file.")
    highspy, messages = load_highspy(), []
    highs = highspy.Highs()
    highs.setOptionValue("log_to_console", False)
    highs.cbLogging.subscribe(lambda event: messages.append(event.message))
    with tempfile.TemporaryDirectory() as folder:
        (copy := Path(folder, "model.mps")).write_bytes("\n".join([*lines[:end], ""]).encode())
        status = highs.readModel(str(copy))
    errors = [text for text in messages if text.startswith(("WARNING", "ERROR")) and not _HARMLESS.search(text)]
    if errors or status == highspy.HighsStatus.kError:
        said = " ".join((errors or [": it cannot be parsed"])[0].partition(":")[2].replace(str(copy), "it").split())
        location = _location(path, lines, re.findall(r'"([^"]+)"|\(([^)]+)\)', said))
        raise InputError(f"{location}: HiGHS says: {said.removesuffix(': ignored')[:200]}. Correct the file.")
    return highs.getModel()


def _location(path: Path, lines: list[str], quoted: list[tuple[str, str]]) -> str:
    """The file's name, and the line number if exactly one line has all the words that a message quotes."""
    words = {word for pair in quoted for word in "".join(pair).split()}
    found = [number for number, line in enumerate(lines, 1) if words and words <= set(line.split())]
    return f"{path}, line {found[0]}" if len(found) == 1 else str(path)


def _refuse_stray_bounds(path: Path, lines: list[str], problem: Problem) -> None:
    """HiGHS takes a misspelt name under BOUNDS for a new variable, and the intended one stays unbounded."""
    name = problem.names[-1]
    first = next((number for number, line in enumerate(lines, 1) if line[:1] != "*" and name in line.split()), 0)
    if any(line.strip().upper() == "BOUNDS" for line in lines[:first]):
        raise InputError(
            f"{path}, line {first}: {brief(name)} has a bound but is not under COLUMNS. Check its spelling."
        )


def _with_pool(path: Path, problem: Problem, row_names: list[str], pattern: str) -> Problem:
    is_cut = np.array([fnmatchcase(name, pattern) for name in row_names], bool)
    cuts, kept = np.flatnonzero(is_cut), np.flatnonzero(~is_cut)
    if not len(cuts):
        raise InputError(f"{path}: no row's name matches {pattern!r}. Correct cut_rows, or remove it for Gomory cuts.")
    is_upper = np.isfinite(problem.row_upper[cuts])
    if len(both := cuts[is_upper == np.isfinite(problem.row_lower[cuts])]):
        raise InputError(f"{path}: the cut {brief(row_names[both[0]])} is not one-sided. Make it an L or a G row.")
    matrix = sparse.diags_array(np.where(is_upper, 1.0, -1.0)) @ problem.matrix[cuts]
    limit = np.where(is_upper, problem.row_upper[cuts], -problem.row_lower[cuts])
    pool = Cuts(matrix.tocsr(), limit, tuple(row_names[row] for row in cuts))
    rest = replace(problem, matrix=problem.matrix[kept], pool=pool)
    return replace(rest, row_lower=problem.row_lower[kept], row_upper=problem.row_upper[kept])


def family_mps(problem: Problem) -> str:
    """A family's instance as free MPS, written here so that the families need no highspy."""
    rows, columns = [f"r{number}" for number in range(1, len(problem.row_upper) + 1)], problem.matrix.tocsc()
    lines = [] if problem.floor == FLOOR else [f"* Strong branching has the floor {problem.floor} on this instance."]
    lines += ["NAME family", "OBJSENSE", " MAX", "ROWS", " N value", *(f" L {row}" for row in rows), "COLUMNS"]
    lines.append(" MARKER 'MARKER' 'INTORG'")
    for column, name in enumerate(problem.names):
        lines.append(f" {name} value {problem.objective[column]}")
        entries = range(columns.indptr[column], columns.indptr[column + 1])
        lines += [f" {name} {rows[columns.indices[entry]]} {columns.data[entry]}" for entry in entries]
    lines += [" MARKER 'MARKER' 'INTEND'", "RHS"]
    lines += [f" limit {row} {limit}" for row, limit in zip(rows, problem.row_upper, strict=True)]
    return "\n".join([*lines, "BOUNDS", *(f" BV bound {name}" for name in problem.names), "ENDATA", ""])

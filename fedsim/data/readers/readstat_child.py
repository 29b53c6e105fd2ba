"""The program in which pyreadstat reads one file. A damaged file can crash that library, and so ends only this process.

It is run by its path and imports nothing of fedsim's, so that it starts quickly. The arguments are the name of
pyreadstat's function, the limit in bytes and the encoding, if any. It takes the file on standard input, and answers
with a pickle: the table and its metadata, the library's complaint, or None if the table would pass the limit.
"""

import io
import pickle
import sys
from typing import Any

_ROOM_FOR_LIBRARIES = 384 * 1024**2


def _read(function: str, limit: int, encoding: str | None) -> Any:
    import pyreadstat

    content, read = sys.stdin.buffer.read(), getattr(pyreadstat, function)
    options = {"encoding": encoding} if encoding else {}
    _, metadata = read(io.BytesIO(content), metadataonly=True, **options)
    most_rows = limit // max(sum(max(width, 8) for width in metadata.variable_storage_width.values()), 1)
    if (metadata.number_rows or 0) > most_rows:
        return None
    table, metadata = read(io.BytesIO(content), row_limit=most_rows + 1, **options)  # not every file states its rows
    return None if len(table) > most_rows else (table, metadata)


def main(function: str, limit: str, encoding: str | None = None) -> None:
    if sys.platform == "linux":
        import resource

        # No header tells how often Stata's rows refer to one long text.
        room, (_, most) = _ROOM_FOR_LIBRARIES + 2 * int(limit), resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (room if most == resource.RLIM_INFINITY else min(room, most), most))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a dump would leave a copy of the rows on the disk
    try:
        answer = _read(function, int(limit), encoding)
    except MemoryError:
        answer = None
    except Exception as error:
        answer = str(error)
    pickle.dump(answer, sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)


if __name__ == "__main__":
    main(*sys.argv[1:])

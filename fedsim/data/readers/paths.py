"""Reading what a path or a pattern stands for."""

import os
from pathlib import Path

from fedsim.common.errors import InputError
from fedsim.data.readers import arrays
from fedsim.data.readers.files import has_suffix, list_files
from fedsim.data.readers.folders import read_folder, read_pictures
from fedsim.data.readers.formats import read_file
from fedsim.data.readers.images import is_picture
from fedsim.data.readers.listing import Listing, base_of, is_stored_set, list_pattern, mention, some_names
from fedsim.data.readers.splits import together
from fedsim.data.sheet import Reading, Source


def read_path(path: Path, reading: Reading) -> Source:
    if os.path.exists(path):
        return _read_matches([path], reading)
    listing, base = list_pattern(path, reading), base_of(path)
    if not listing.files:
        found = some_names(base, listing.aside, 3) or "nothing"
        raise InputError(f"{path}: it matches {found}, and no data. Correct the pattern, or name a file.")
    mention(base, listing.aside)
    return _read_matches(listing.files, reading)


def _read_matches(found: list[Path], reading: Reading) -> Source:
    if listed := [match for match in found if has_suffix(match, reading.files) and match.is_file()]:
        folder = _common_folder(listed)
        mention(_common_folder(found), sorted(set(found) - set(listed)))
        return Source([list_files(folder, listed)])
    used, unused = arrays.companions(found, reading)
    mention(_common_folder(found), sorted(unused.intersection(found)))
    found = [match for match in found if match not in used and match not in unused]
    pictures = list(filter(is_picture, found))
    parts = [_read_entry(match, reading) for match in found if not is_picture(match)]
    if pictures:
        parts.append(read_pictures(_common_folder(pictures), Listing(pictures), reading))
    return together(parts)


def _common_folder(files: list[Path]) -> Path:
    return Path(os.path.commonpath([file.parent for file in files]))


def _read_entry(path: Path, reading: Reading) -> Source:
    return read_folder(path, reading) if path.is_dir() and not is_stored_set(path) else read_file(path, reading)

"""Reading a folder. Each file in it is read, or is mentioned as no data, or stops the run."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from fedsim.common.errors import InputError
from fedsim.data.readers import arrays, images
from fedsim.data.readers.content import stem_of, suffix_of
from fedsim.data.readers.files import has_suffix, list_files, named_in
from fedsim.data.readers.formats import own_name, read_file, reader_for, without_shard
from fedsim.data.readers.layout import Place, place_files, with_classes, with_table_sites
from fedsim.data.readers.listing import Listing, list_folder, mention, some_names
from fedsim.data.readers.splits import SPLITS, TRAIN, read_splits, together
from fedsim.data.sheet import Reading, Sheet, Source

_MOST_PICTURES = 10
"""So many pictures beside tables illustrate them."""


def read_folder(folder: Path, reading: Reading) -> Source:
    listing = list_folder(folder, reading)
    files, aside = listing.files, [*listing.aside, *listing.empty]
    listed = [path for path in files if has_suffix(path, reading.files)]
    tables = [path for path in files if (reader_for(path) or path.is_dir()) and not has_suffix(path, reading.files)]
    pictures, columns = list(filter(images.is_picture, files)), [path for path in files if suffix_of(path) == ".npy"]
    has_training_table = any(SPLITS.get(own_name(path).lower()) == TRAIN for path in tables)
    if listed and not has_training_table:
        _refuse_others(folder, files, listed + tables, f"{' or '.join(reading.files)} files")
        source, aside = _read_listed(folder, listed, reading), aside + tables
    elif len(pictures) > len(tables) and not has_training_table:
        _refuse_others(folder, files, pictures, "images")
        source = read_pictures(folder, replace(listing, files=pictures), reading)
    elif tables:
        source = _read_tables(folder, replace(listing, files=tables), reading, read_file)
        aside += _beside_tables(folder, files, tables, source, reading)
    elif columns and reading.as_written:
        _refuse_others(folder, files, columns, ".npy files")
        homes = sorted({path.parent for path in columns})
        source = _read_tables(folder, replace(listing, files=homes), reading, _read_columns)
    else:
        wanted = f"{' or '.join(reading.files)} files" if reading.files else "tables, .npz files or images"
        held = f", only {some_names(folder, files + listing.aside, 3)}" if files or listing.aside else ""
        raise InputError(f"{folder}: it holds no {wanted}{held}. Name a data file, or a pattern.")
    mention(folder, aside)
    return source


def _beside_tables(folder: Path, files: list[Path], tables: list[Path], source: Source, reading: Reading) -> list[Path]:
    """What else may lie there unread: unused arrays, a few pictures, and files that the rows name."""
    used, unused = arrays.companions(tables, reading)
    others = sorted(set(files).difference(tables, used, unused))
    named = named_in([*source.sheets, *source.test], others)
    pictures = sorted(set(filter(images.is_picture, others)).difference(named))
    _refuse_others(folder, others, named + pictures if len(pictures) <= _MOST_PICTURES else named, "tables or arrays")
    if reading.as_written:  # the method opens the named files itself
        return [*unused, *pictures]
    return [*unused, *pictures, *{folder / path.relative_to(folder).parts[0] for path in named}]


def _refuse_others(folder: Path, files: list[Path], accounted: list[Path], kind: str) -> None:
    if not (others := sorted(set(files).difference(accounted))):
        return
    if reader_for(others[0]) or images.is_picture(others[0]):
        problem = "is data of another kind. Move that"
    else:
        problem = "has no reader. If that is data, save it as the others are. Otherwise move it"
    raise InputError(
        f"{folder}: among its {kind} is {some_names(folder, others, 3)}, which {problem} out of the folder, "
        "or name the files to read with a pattern."
    )


def _read_columns(home: Path, reading: Reading) -> Source:
    files = [path for path in list_folder(home, reading).files if path.parent == home]
    return Source([arrays.read_columns(home, files)])


def _refuse_empty(empty: list[Path], kind: str) -> None:
    if empty:
        raise InputError(f"{empty[0]}: the folder is empty. Put its {kind} in it, or remove it.")


def _home(folder: Path, places: list[Place]) -> Path:
    """The folder of a split that has one, from which its files are named."""
    tops = {place.path.relative_to(folder).parts[0] for place in places}
    return folder / tops.pop() if len(tops) == 1 and places[0].split_at == 0 else folder


def _read_listed(folder: Path, files: list[Path], reading: Reading) -> Source:
    places = place_files(folder, files)

    def read(split: str, _: Reading) -> list[Sheet]:
        own = [place for place in places if place.split == split]
        return [list_files(_home(folder, own), [place.path for place in own])]

    return read_splits((place.split for place in places), read, reading)


def read_pictures(folder: Path, listing: Listing, reading: Reading) -> Source:
    places = with_classes(folder, place_files(folder, listing.files), reading)
    if reading.needs_classes and (labels := {place.label for place in places if place.label and place.split == TRAIN}):
        # A class may be missing at one site or in one split. An empty folder of any other name has lost its images.
        deepest = max(1 + (place.site is not None) + (place.split_at is not None) for place in places)
        lost = [path for path in listing.empty if len(path.relative_to(folder).parts) <= deepest]
        _refuse_empty([path for path in lost if path.name not in (*labels, *reading.classes)], "images")

    def read(split: str, reading: Reading) -> list[Sheet]:
        own = [place for place in places if place.split == split]
        return images.read_images(_home(folder, own), own, reading, folder.name)

    return read_splits((place.split for place in places), read, reading)


def _read_tables(
    folder: Path, listing: Listing, reading: Reading, read_one: Callable[[Path, Reading], Source]
) -> Source:
    places = with_table_sites(
        folder, place_files(folder, listing.files, {path: own_name(path) for path in listing.files})
    )
    if any(place.site for place in places):
        _refuse_empty([path for path in listing.empty if path.parent == folder], "site's files")
    _refuse_twins(folder, places)

    def read_place(place: Place, reading: Reading) -> Source:
        source = read_one(place.path, reading)
        if place.site:
            return source.changed(site=place.site, shares_site=True)
        is_named_for_split = place.split_at is not None and without_shard(source.sheets[0].site).lower() in SPLITS
        return source.changed(site=folder.name) if is_named_for_split else source

    def read(split: str, reading: Reading) -> list[Sheet]:
        found = together([read_place(place, reading) for place in places if place.split == split])
        if found.test:
            raise InputError(f"{found.test[0].origin}: it is a split inside a split. Name that file alone.")
        return found.sheets

    if places[0].split_at is None:
        return together([read_place(place, reading) for place in places])
    return read_splits((place.split for place in places), read, reading)


def _refuse_twins(folder: Path, places: list[Place]) -> None:
    """Rows that were saved in two forms would count twice, and be both trained and tested on."""
    seen: dict[tuple[Path, str, str], Path] = {}
    for path in (place.path for place in places):
        # In UCI's sets, NAME.test has other rows than NAME.data.
        key = path.parent, path.name if path.is_dir() else stem_of(path), ".test" if suffix_of(path) == ".test" else ""
        if (twin := seen.setdefault(key, path)) != path:
            names = some_names(folder, [twin, path]).replace(", ", " and ", 1)
            raise InputError(f"{folder}: {names} may hold the same rows. Remove one, or name the files in a list.")

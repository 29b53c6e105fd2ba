"""What the folders above a file say of it: its split, its site and its class."""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fedsim.common.errors import InputError
from fedsim.data.readers.listing import some_names
from fedsim.data.readers.splits import SPLITS, TRAIN
from fedsim.data.sheet import Reading

logger = logging.getLogger("fedsim")

_SITE = re.compile(r"(site|client|hospital|clinic|cent(er|re)|institution|silo)s?([-_ \d].*)?", re.IGNORECASE)
_IMAGES = re.compile(r"(image|img|scan)s?(tr|ts)?", re.IGNORECASE)
_MASKS = re.compile(r"(mask|label|annotation|segmentation|seg|gt|ground_?truth)s?(tr|ts)?", re.IGNORECASE)
_PERSON = re.compile(r"(patient|subject|person|participant|case|study|pat|pt|sub|id|p|s)[-_ ]?\d.*", re.IGNORECASE)


@dataclass(frozen=True)
class Place:
    path: Path
    names: tuple[str, ...]
    """The folders from the source down to the file, without its split."""
    split: str = TRAIN
    split_at: int | None = None
    """How many of the names come before the split."""
    site: str | None = None
    """The file's site, if a folder gives it."""
    label: str = ""

    @property
    def person(self) -> str:
        """The folder, such as patient_12, that holds one person's images of a class."""
        below = self.names[1 + (self.site is not None) :]
        return next((name for name in below if _PERSON.fullmatch(name)), "")


def place_files(folder: Path, files: Sequence[Path], stems: Mapping[Path, str] | None = None) -> list[Place]:
    """With `stems`, a file's own name may be its split. There are splits only if one of them is `train`."""
    whole = [Place(path, (path if path.is_dir() else path.parent).relative_to(folder).parts) for path in files]
    places = [_with_split(place, (stems or {}).get(place.path, "")) for place in whole]
    if not any(place.split_at is not None and place.split == TRAIN for place in places):
        return whole
    if loose := [place.path for place in places if place.split_at is None]:
        if stems is None and all(
            place.split == TRAIN and place.split_at in (None, len(place.names)) for place in places
        ):
            return whole  # `train` is a class here, like `bus` and `car`
        raise InputError(
            f"{folder}: it has a training split, but no split holds {some_names(folder, loose, 3)}. Move that into "
            "a split or out of the folder, or name the files to read in data.source and data.test."
        )
    return places


def _with_split(place: Place, stem: str) -> Place:
    for at, name in enumerate((*place.names, stem)):
        if split := SPLITS.get(name.lower()):
            return Place(place.path, place.names[:at] + place.names[at + 1 :], split, at)
    return place


def with_table_sites(folder: Path, places: list[Place]) -> list[Place]:
    """Tables that lie in several folders belong to the sites that those are named for."""
    training = [place.names for place in places if place.split == TRAIN]
    depths = range(max(map(len, training)))
    level = next((level for level in depths if len({names[level : level + 1] for names in training}) > 1), None)
    if level is None:
        return places
    if loose := [place.path for place in places if place.split == TRAIN and len(place.names) <= level]:
        below = [place.path for place in places if len(place.names) > level]
        raise InputError(
            f"{folder}: it holds {some_names(folder, loose, 3)} and, in a folder below, "
            f"{some_names(folder, below, 3)}. Keep all the files side by side or each site's in a folder, "
            "or name those to read with a pattern."
        )
    return [replace(place, site=place.names[level]) if place.names[level:] else place for place in places]


def with_classes(folder: Path, places: list[Place], reading: Reading) -> list[Place]:
    """Give images their classes. The class is the first folder, or the second if the first is the site."""
    training = [place for place in places if place.split == TRAIN]
    _refuse_masks(folder, training, reading)
    of_class, of_site = _levels(folder, training, reading)
    if of_site is not None:
        if loose := [place.path for place in training if len(place.names) < 2]:
            raise InputError(
                f"{folder}: its images lie in a folder for a site and one for a class, but not "
                f"{some_names(folder, loose, 3)}. Move that into such folders, or out of this one."
            )
        layout = "SITE/CLASS" if of_class else "CLASS/SITE"
        logger.info(
            "%s: its folders are read as %s. If that is wrong, list the classes in data.classes.", folder, layout
        )

    def placed(place: Place) -> Place:
        names = *place.names, "", ""
        # Held-out images may lie in folders for their classes alone.
        if of_site is None or (len(place.names) < 2 and not place.split_at):
            return replace(place, label=names[0])
        return replace(place, label=names[of_class], site=names[of_site])

    return list(map(placed, places))


def _refuse_masks(folder: Path, training: list[Place], reading: Reading) -> None:
    """The usual layout for segmentation would otherwise train a model to tell images from their masks."""
    if not reading.needs_classes or reading.classes or reading.as_format_1:
        return
    names = sorted({name for place in training for name in place.names[:2]})
    images, masks = (next(filter(kind.fullmatch, names), None) for kind in (_IMAGES, _MASKS))
    if images and masks:
        raise InputError(
            f"{folder}: the folders {images!r} and {masks!r} look like images with their masks, and fedsim reads "
            "folders as classes. For segmentation, set data.source to a function that returns your Dataset, as "
            "./data.py:load. If they are classes, list them in data.classes."
        )


def _levels(folder: Path, training: list[Place], reading: Reading) -> tuple[int, int | None]:
    """Find the folder levels of the class and the site. SITE/CLASS and CLASS/patient differ only in their names."""
    pairs = {place.names[:2] for place in training if len(place.names) > 1}
    if not pairs or not reading.needs_classes or reading.as_format_1:
        return 0, None
    outer, inner = {pair[0] for pair in pairs}, Counter(pair[1] for pair in pairs)
    do_recur = 2 * sum(count > 1 for count in inner.values()) >= len(inner)
    class_first = 0, 1 if reading.by_site and do_recur else None
    if outer.intersection(reading.classes):
        return class_first
    if inner.keys() & set(reading.classes):
        return 1, 0
    if all(map(_PERSON.fullmatch, inner)):
        return 0, None
    if all(map(_SITE.fullmatch, inner)):
        return class_first
    holds_sites = _SITE.fullmatch(folder.name) and folder.name.lower().endswith("s")
    if holds_sites or all(map(_SITE.fullmatch, outer)) or all(place.split_at == 1 for place in training):
        return 1, 0
    if not do_recur:
        return 0, None
    if reading.by_site:
        return 1, 0
    raise InputError(
        f"{folder}: its classes may be {', '.join(sorted(outer)[:3])} or, in the folders below those, "
        f"{', '.join(sorted(inner)[:3])}. List the classes in data.classes."
    )

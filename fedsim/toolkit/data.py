"""Reading and writing a method's own files as fedsim does."""

from fedsim.common.csv_text import csv_text
from fedsim.common.files import safe_name, write_atomically
from fedsim.data.features import Feature, places_of, terms_of
from fedsim.data.federated import Roster
from fedsim.data.indices import Indices
from fedsim.data.labels import class_number
from fedsim.data.named import cached_folder
from fedsim.data.pixels import fills_16_bits
from fedsim.data.readers.arrays import read_npy
from fedsim.data.readers.content import read_utf8
from fedsim.data.readers.files import PATH, files_in
from fedsim.data.readers.image_file import opened, refuse_frames, upright
from fedsim.data.readers.images import SUFFIXES, load_images
from fedsim.data.sheet import ARRAY_LABEL, Reading
from fedsim.data.sources import find_origin, read_source
from fedsim.data.spelling import in_order, name_key, value_key
from fedsim.data.table import Table

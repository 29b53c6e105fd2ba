"""A method's options, and the messages that refuse them."""

from fedsim.common.errors import blaming, brief, describe, import_optional, suggest
from fedsim.common.registry import Entry
from fedsim.scenario.block import Block
from fedsim.scenario.document import read_document
from fedsim.scenario.options import NameOrPath, NamesOrPaths, Nested, OptionalNameOrPath
from fedsim.scenario.plugins import Plugin, configure, find_code
from fedsim.scenario.schema import Choice, Count, Name, Names, Schedule, Share
from fedsim.scenario.server import Decay

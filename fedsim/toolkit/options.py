"""A method's options, and the messages that refuse them."""

from fedsim.common.errors import blaming, brief, describe, import_optional, listed, suggest
from fedsim.common.registry import Entry
from fedsim.scenario.block import Block, Choice, Count, Name, Names, Share
from fedsim.scenario.document import Depending, read_document
from fedsim.scenario.options import NameOrPath, NamesOrPaths, Nested, OptionalNameOrPath
from fedsim.scenario.plugins import Plugin, configure, find_code
from fedsim.scenario.server import Decay
from fedsim.scenario.train import Schedule

"""Bytes become exactly the text that was saved, or a message."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedsim import InputError
from fedsim.common.decoding import decode

MESSY = ["é", "½,½\n", "😀😀,!!!???\n", "\x1b[0m\x1c\u200b", "Ã©", "+/v8 ~{ab~}", '<meta charset="cp1252">ü', "中文"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_is_read_however_messy_it_looks(encoding):
    assert [decode(text.encode(encoding), "t") for text in MESSY] == MESSY


@given(st.text(st.characters(codec="utf-8", min_codepoint=1, exclude_characters="\ufeff")))
def test_valid_utf8_is_never_read_as_anything_else(text):
    assert decode(text.encode(), "t") == text


@pytest.mark.parametrize("text", ["é", "a,b\n“x”,€5\n", "±½"])
def test_a_tiny_windows_file_is_read(text):
    assert decode(text.encode("cp1252"), "t") == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_one_letter_late_in_a_large_file_is_read(encoding):
    text = "1,2\n" * 2_600_000 + "ü"  # past the 10 MB at which the library changes its ways
    found = decode(text.encode(encoding), "t")
    assert (found[0], len(found), found[-1]) == ("1", 10_400_001, "ü")


@pytest.mark.parametrize("encoding", ["cp1251", "utf-16-be", "shift_jis"])
def test_a_stated_encoding_is_used(encoding):
    assert decode("да,1".encode(encoding), "t", encoding) == "да,1"


def test_a_byte_order_mark_outweighs_a_stated_encoding():
    assert decode("да".encode("utf-8-sig"), "t", "cp1251") == "да"


def test_a_byte_of_no_known_encoding_is_refused_with_its_line():
    with pytest.raises(InputError, match=r"t, line 2: this is not whole UTF-8 or Windows-1252 text\. Save it"):
        decode(b"a\n\x81", "t")


def test_utf16_without_its_mark_is_refused():
    with pytest.raises(InputError, match="has no byte order mark"):
        decode("a,b".encode("utf-16-le"), "t")

"""Telling the encoding of a file that a person saved."""

import codecs
import re

_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it begins with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Nearly any bytes decode as Windows-1252, so other encodings are told by what Western text never holds.
_UTF8_LETTER = re.compile(rb"\xc3[\xa1-\xba\xbc]|\xe2\x80[\x90-\xa6]")
_NOT_WESTERN = re.compile(
    rb"[\x81\x8d\x8f\x90\x9d]"  # unassigned
    rb"|[\x82\x83\x86-\x89\x8b\x8c\x8e\xc6](?<=[a-z].)(?=[a-z])"  # accents of MS-DOS and the old Mac
    rb"|([^\x00-\x7f\x85\x91-\x97\xa0\xab\xbb])(?!\1)[^\x00-\x7f\x85\x91-\x97\xa0\xab\xbb]{3}"  # not Latin
)


def detect_encoding(content: bytes) -> str:
    """The codec for `content`: by its mark, else UTF-8 if valid, else Windows-1252 if plausible.

    Otherwise it raises a UnicodeDecodeError that points at the first byte in doubt.
    """
    for mark, encoding in _MARKS:
        if content.startswith(mark):
            return encoding
    # Unmarked UTF-16 shows as a zero in every other byte of Latin text.
    for offset, encoding in ((1, "utf-16-le"), (0, "utf-16-be")):
        if content[offset::2].count(0) > len(content) / 4 > 4 * content[1 - offset :: 2].count(0):
            return encoding
    try:
        content.decode("utf-8")
    except UnicodeDecodeError as error:
        if _UTF8_LETTER.search(content) or not content[: error.start].isascii():
            raise
        if odd := _NOT_WESTERN.search(content):
            raise UnicodeDecodeError("cp1252", content, odd.start(), odd.end(), "not Western text") from None
        return "cp1252"
    return "utf-8"

"""Text as editors and shells save it."""

import codecs

from sqs_core.errors import InputError

# UTF-32's mark starts with UTF-16's, so it is tried first.
_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def decode_text(data: bytes, name: str) -> str:
    """Read UTF-8, or UTF-16 or UTF-32 with a byte-order mark. Every kind of line end becomes a newline."""
    encoding = next((encoding for encoding, marks in _MARKS.items() if data.startswith(marks)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        label = encoding.removesuffix("-sig").upper()
        raise InputError(f"{name} is not valid {label} (at byte {error.start}): save it as UTF-8") from None
    if "\0" in text:
        raise InputError(f"{name} holds NUL bytes, so it is binary or UTF-16 with no mark: save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")

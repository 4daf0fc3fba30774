"""Decoding and normalizing text files, and reading word lists."""

import re
import unicodedata
from pathlib import Path

from bs4.dammit import UnicodeDammit

from hedgelens.errors import InputError
from hedgelens.progress import log_message

MAX_FILE_BYTES = 100_000_000
_LIST_MARKER = re.compile(r"^([-*+•–—·]|\d+[.)])\s+")


def check_file_size(path: Path) -> None:
    """Raise `InputError` if `path` is inaccessible or larger than `MAX_FILE_BYTES`."""
    try:
        size = path.stat().st_size
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if size > MAX_FILE_BYTES:
        raise InputError(
            f"{path} has {size:,} bytes, over the limit of {MAX_FILE_BYTES // 10**6} MB."
        )


def normalize_text(text: str) -> str:
    """Return `text` in Unicode NFC, with LF in place of CRLF."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n"))


def normalize_file_text(text: str) -> str:
    """Return `text` in Unicode NFC, with LF in place of CRLF and of a lone CR."""
    return normalize_text(text).replace("\r", "\n")


def read_verbatim_text(path: Path, *, allow_nul: bool = False) -> str:
    """Return the decoded content of `path`, unchanged except for its byte order mark.

    A NUL character indicates a binary file, and is an error unless `allow_nul` is true.
    """
    check_file_size(path)
    try:
        decoded = UnicodeDammit(
            path.read_bytes() or b"\n", user_encodings=["utf-8", "windows-1252"]
        )
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    text = decoded.unicode_markup or ""
    if ("\0" in text and not allow_nul) or (text and decoded.contains_replacement_characters):
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    if not (decoded.original_encoding or "utf").startswith("utf"):
        log_message(f"{path.name} is not Unicode, so it was read as {decoded.original_encoding}.")
    return text


def read_text(path: Path) -> str:
    """Return the content of `path` in Unicode NFC, with LF line endings."""
    return normalize_file_text(read_verbatim_text(path))


def read_words(path: Path) -> tuple[str, ...]:
    """Return the sorted, distinct, lowercase entries of a word list.

    The file has one word or phrase per line, and `#` starts a comment.
    """
    words = set()
    for line_number, line in enumerate(read_text(path).splitlines(), start=1):
        entry = _LIST_MARKER.sub("", line.partition("#")[0].strip()).strip(' ,;"“”')
        if re.search("[,;\t\uff0c\uff1b、]", entry):
            raise InputError(
                f"{path}, line {line_number}: put one word or phrase on each line; got {entry!r}."
            )
        entry = " ".join(entry.split())
        # İ is kept, because its lowercase form has two code points.
        words.add("İ".join(part.lower() for part in entry.split("İ")))
    words.discard("")
    if not words:
        raise InputError(f"{path} lists no words.")
    return tuple(sorted(words))

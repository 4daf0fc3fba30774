"""Decode the token strings of other tools to the bytes of the response text."""

import ast
import codecs
import re
from collections.abc import Sequence
from typing import Literal

import pandas as pd
lazy from gguf.vocab import bytes_to_unicode

from hedgelens.errors import InputError

PieceEncoding = Literal["auto", "text", "byte_level", "sentencepiece"]

SPECIAL_TOKEN = re.compile(r"<(?!0x[0-9A-F]{2}>)[^<>\s]+>|\[[A-Z_]{3,}\]")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_BYTES_LITERAL = re.compile(r"""b'([ -&(-\[\]-~]|\\[\\'nrt]|\\x[0-9a-f]{2})*'|b"[ !#-\[\]-~]*\"""")
# A table with this many distinct lowercase words and such a long response must contain a space.
_MIN_WORD_COUNT, _MIN_RESPONSE_LENGTH = 5, 12
_RECOVERY_HINT = (
    "Take the pieces unchanged from tokenizer.convert_ids_to_tokens, or set piece_encoding to "
    '"text" if they are the literal text.'
)


def decode_pieces(
    pieces: pd.Series, ids: pd.Series, encoding: PieceEncoding, source: str
) -> list[bytes]:
    """Return the bytes of each piece. A piece that is already `bytes` is unchanged.

    Args:
        pieces: One `str` or `bytes` per token.
        ids: The response id of each token.
        encoding: The notation of the `str` pieces. "auto" infers it from the whole table.
        source: The name of the table in error messages.
    """
    is_string = pieces.map(lambda piece: isinstance(piece, str))
    strings = list(pieces[is_string].unique())
    if encoding == "auto" and strings:
        if all(map(_BYTES_LITERAL.fullmatch, strings)):  # as DataFrame.to_csv writes bytes
            return [ast.literal_eval(p) if isinstance(p, str) else p for p in pieces]
        encoding = _infer_encoding(pieces[is_string], ids[is_string], source)
    if encoding == "byte_level":
        decoded = _decode_byte_level(strings)
    elif encoding == "sentencepiece":
        decoded = {string: _decode_sentencepiece(string) for string in strings}
    else:
        decoded = {string: string.encode(errors="replace") for string in strings}
    return [decoded.get(piece, piece) for piece in pieces]


def _infer_encoding(pieces: pd.Series, ids: pd.Series, source: str) -> PieceEncoding:
    """Return the one encoding that explains `pieces`, or raise if they are lossy or ambiguous."""
    # Tokenizers store special tokens and runs of white space literally, in every encoding.
    strings = [s for s in pieces.unique() if s.strip() and not SPECIAL_TOKEN.fullmatch(s)]
    spaced_piece = next((string for string in strings if " " in string), None)
    marked_piece = next((string for string in strings if re.match(r"▁+[^\W_]", string)), None)
    if spaced_piece and marked_piece:
        raise InputError(
            f"{source} mixes SentencePiece pieces ({marked_piece!r}) with decoded text "
            f"({spaced_piece!r}). {_RECOVERY_HINT}"
        )
    if not spaced_piece and any("▁" in string for string in strings):
        return "sentencepiece"
    if _is_byte_level(pieces, ids, strings, has_spaces=bool(spaced_piece)):
        if spaced_piece:
            raise InputError(
                f"{source} mixes byte-level BPE characters (such as Ġ, Ċ or Ã) with decoded text "
                f"({spaced_piece!r}). {_RECOVERY_HINT}"
            )
        return "byte_level"
    _check_is_lossless(pieces, ids, strings, source)
    has_byte_tokens = any(map(_BYTE_TOKEN.fullmatch, strings))
    return "sentencepiece" if has_byte_tokens else "text"


def _is_byte_level(
    pieces: pd.Series, ids: pd.Series, strings: Sequence[str], has_spaces: bool
) -> bool:
    characters = set("".join(strings))
    if "".join(characters).isascii() or not characters <= {" ", *bytes_to_unicode().values()}:
        return False
    if not has_spaces and any(string.startswith("Ġ") for string in strings):
        return True
    # Accented text uses the same characters, but read as bytes it is not valid UTF-8.
    decoded = _decode_byte_level(list(pieces.unique()))
    texts = []
    for _, response_pieces in pieces.groupby(ids, sort=False):
        response_bytes = b"".join(decoded[piece] for piece in response_pieces)
        try:  # The token limit can truncate the last character.
            texts.append(codecs.getincrementaldecoder("utf-8")().decode(response_bytes))
        except UnicodeDecodeError:
            return False
    has_multibyte_text = any(not decoded[s].isascii() for s in strings) and not all(
        text.isascii() for text in texts
    )
    return has_multibyte_text or any(re.search("^Ġ|Ċ", string) for string in strings)


def _check_is_lossless(
    pieces: pd.Series, ids: pd.Series, strings: Sequence[str], source: str
) -> None:
    is_replaced = pieces.map(lambda piece: "\ufffd" in piece)
    if is_replaced.any():
        raise InputError(
            f"{source}, token {is_replaced.idxmax() + 1}: the piece contains U+FFFD, which "
            f"tokenizer.decode writes in place of a partial character. {_RECOVERY_HINT}"
        )
    word_count = sum(len(s) > 1 and s.isalpha() and s.islower() for s in strings)
    has_prose = word_count >= _MIN_WORD_COUNT and ids.value_counts().max() >= _MIN_RESPONSE_LENGTH
    if has_prose and not any(" " in string for string in strings) and " " not in set(pieces):
        raise InputError(
            f"{source}: no piece contains a space, so the word boundaries are lost. Decoding "
            f"single SentencePiece tokens does that, as does trimming cells. {_RECOVERY_HINT}"
        )


def _decode_byte_level(strings: Sequence[str]) -> dict[str, bytes]:
    """Map each string to its bytes. Special tokens and other characters are literal."""
    byte_by_character = {char: bytes([byte]) for byte, char in bytes_to_unicode().items()}
    decoded = {}
    for string in strings:
        if SPECIAL_TOKEN.fullmatch(string):
            decoded[string] = string.encode(errors="replace")
        else:
            parts = (byte_by_character.get(c) or c.encode(errors="replace") for c in string)
            decoded[string] = b"".join(parts)
    return decoded


def _decode_sentencepiece(string: str) -> bytes:
    if match := _BYTE_TOKEN.fullmatch(string):
        return bytes.fromhex(match[1])
    if SPECIAL_TOKEN.fullmatch(string):
        return string.encode(errors="replace")
    return string.replace("▁", " ").encode(errors="replace")

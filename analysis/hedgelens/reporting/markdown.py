"""Writing values as Markdown. A value that is not of the type `Markdown` is escaped."""

import re
from collections.abc import Sequence
from typing import NamedTuple

# Column widths, in characters.
_MIN_WIDTH, _MAX_NUMBER_WIDTH, _MAX_TEXT_WIDTH, _PADDING = 3, 22, 60, 3


class Markdown(str):
    """Text that is already Markdown, and is not escaped again."""


class Table(NamedTuple):
    """Printed cells. `is_text` says which columns are aligned left; the others hold numbers."""

    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    is_text: Sequence[bool]


def escape_markdown(value: object) -> Markdown:
    """Return `value` as one line of Markdown that renders as its literal text."""
    if isinstance(value, Markdown):
        return value
    text = re.sub(r"[\x00-\x20\x7f]+", " ", str(value))
    # All ASCII punctuation is escaped, except - . , and ' between two word characters.
    return Markdown(re.sub(r"(?!(?<=\w)[-.,']\w)[!-/:-@\[-`{-~]", r"\\\g<0>", text))


def disable_shortcodes(text: str) -> str:
    """Return `text` with an invisible word joiner after each brace, and each `&` of an entity.

    Quarto expands shortcodes in metadata, attributes and code after Markdown escapes have been
    removed, and parses some metadata repeatedly. No decoding of the result contains `{{`, or
    `>}}`, which stops a render if it is in a title.
    """
    return re.sub(r"[{}]|&(?=\S)", "\\g<0>\N{WORD JOINER}", text)


def escape_attribute(text: str) -> str:
    """Return `text` as the value of a quoted Markdown attribute, such as `fig-alt`."""
    single_line = disable_shortcodes(" ".join(text.split()))
    return re.sub(r"[^\w .,]", lambda match: f"&#{ord(match[0])};", single_line)


def strip_markdown(cell: object) -> str:
    """Return a table's `cell` as plain text, without escapes or emphasis."""
    if not isinstance(cell, Markdown):
        return str(cell)
    return re.sub(r"\\(.)|\[\*\*|\*\*\]\{\}|[*`]", lambda match: match[1] or "", cell)


def format_token_in_context(before: str, token: str, after: str) -> Markdown:
    """Return `token` in bold between `before` and `after`. A line break is shown as ¶."""
    before, token, after = (text.replace("\n", "¶") for text in (before, token, after))
    label = escape_markdown(token).strip() or "·"
    space = " " if token.startswith(" ") else ""
    return Markdown(f"…{escape_markdown(before)}{space}[**{label}**]{{}}{escape_markdown(after)}…")


def format_pipe_table(table: Table) -> str:
    """Return `table` in Pandoc's pipe syntax, in which the dashes set the column widths."""
    separators = []
    for column, title in enumerate(table.header):
        texts = [*(str(row[column]) for row in table.rows), *title.split()]
        max_width = _MAX_TEXT_WIDTH if table.is_text[column] else _MAX_NUMBER_WIDTH
        width = min(max([_MIN_WIDTH, *map(len, texts)]), max_width)
        dashes = "---" * (width + _PADDING)
        separators.append(f":{dashes}" if table.is_text[column] else f"{dashes}:")
    header, *rows = ([escape_markdown(cell) for cell in row] for row in (table.header, *table.rows))
    lines: list[Sequence[str]] = [header, separators, *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)

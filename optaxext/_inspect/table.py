"""Tables as text and as HTML. Whatever a cell holds stays text in both."""

import dataclasses
import html
import unicodedata
from collections.abc import Mapping, Sequence

_BYTE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")


@dataclasses.dataclass(frozen=True)
class Table:
    """Columns by heading. Those named in `numeric` are aligned to the right."""

    columns: Mapping[str, Sequence[str]]
    numeric: frozenset[str]

    def as_text(self) -> str:
        padded = []
        for heading, cells in self.columns.items():
            texts = [heading, *map(_printable, cells)]
            width = max(map(_width, texts))
            texts.insert(1, "-" * width)
            padded.append([_pad(text, width, right=heading in self.numeric) for text in texts])
        return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))

    def as_html(self) -> str:
        def row(tag: str, texts: Sequence[str]) -> str:
            sides = ("right" if heading in self.numeric else "left" for heading in self.columns)
            cells = (_html_cell(tag, side, text) for side, text in zip(sides, texts, strict=True))
            return f"<tr>{''.join(cells)}</tr>"

        body = "\n".join(row("td", texts) for texts in zip(*self.columns.values(), strict=True))
        return f"<table>\n<thead>{row('th', list(self.columns))}</thead>\n<tbody>\n{body}\n</tbody>\n</table>"


def show_bytes(count: int) -> str:
    """A size in binary units, such as "1.5 MiB"."""
    size, power = float(count), 0
    while round(size, 1) >= 1024 and power < len(_BYTE_UNITS) - 1:
        size, power = size / 1024, power + 1
    return f"{size:.{min(power, 1)}f} {_BYTE_UNITS[power]}"


def _html_cell(tag: str, side: str, text: str) -> str:
    # Notebooks typeset what lies between dollar signs, except inside <code>.
    escaped = html.escape(_printable(text))
    content = f"<code>{escaped}</code>" if "$" in text or "\\" in text else escaped
    return f'<{tag} style="text-align: {side}">{content}</{tag}>'


def _printable(text: str) -> str:
    """A line break or a terminal's control code in a name is spelled out."""
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(char) else 1 + (unicodedata.east_asian_width(char) in "WF") for char in text)


def _pad(text: str, width: int, *, right: bool) -> str:
    spaces = " " * (width - _width(text))
    return spaces + text if right else text + spaces

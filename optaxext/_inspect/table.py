"""Tables as text and as HTML. Whatever a cell holds stays text in both."""

import dataclasses
import html
from collections.abc import Callable, Mapping, Sequence

import humanize
import tabulate


@dataclasses.dataclass(frozen=True)
class Table:
    """Columns by heading. Those named in `numeric` are aligned to the right."""

    columns: Mapping[str, Sequence[str]]
    numeric: frozenset[str]

    def as_text(self) -> str:
        return self._render("simple", printable)

    def as_html(self) -> str:
        return self._render("unsafehtml", text_as_html)

    def _render(self, style: str, spell: Callable[[str], str]) -> str:
        cells = {spell(heading): list(map(spell, texts)) for heading, texts in self.columns.items()}
        sides = ["right" if heading in self.numeric else "left" for heading in self.columns]
        return str(tabulate.tabulate(cells, "keys", style, colalign=sides, disable_numparse=True))


def show_bytes(count: int) -> str:
    """A size in binary units, such as "1.5 MiB"."""
    return humanize.naturalsize(count, binary=True) if count >= 1024 else f"{count} B"


def text_as_html(text: str) -> str:
    # Notebooks typeset what lies between dollar signs, except inside <code>.
    escaped = html.escape(printable(text))
    return f"<code>{escaped}</code>" if "$" in text or "\\" in text else escaped


def printable(text: str) -> str:
    """A line break or a terminal's control code in a name is spelled out."""
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)

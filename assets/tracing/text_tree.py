"""Plain-text trees. Control characters are escaped, so user text cannot move the cursor, set a colour or add a line."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class TextNode:
    """A line of text with its child nodes. `str()` draws the whole tree."""

    text: str
    children: Sequence[TextNode] = field(default_factory=list)

    def __str__(self) -> str:
        return "\n".join(self._iter_lines())

    def _iter_lines(self) -> Iterator[str]:
        yield escape_unprintable(self.text).rstrip()
        for child in self.children:
            branch, continuation = ("└─ ", "   ") if child is self.children[-1] else ("├─ ", "│  ")
            for index, line in enumerate(child._iter_lines()):
                yield (continuation if index else branch) + line


def escape_unprintable(text: str) -> str:
    """Return `text` with each unprintable character replaced by its escape sequence."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def align_columns(rows: Iterable[Sequence[str]], right_aligned: Sequence[int] = ()) -> list[TextNode]:
    """Return a leaf node for each of `rows`, padded into columns.

    `right_aligned` holds the indices of the right-aligned columns. Empty columns are omitted.
    """
    cells = [[escape_unprintable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    padded = (
        [
            cell.rjust(width) if index in right_aligned else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        for row in cells
    )
    return [TextNode("  ".join(filter(None, row))) for row in padded]


def format_quantity(count: int, noun: str) -> str:
    """Format `count` with `noun`, pluralised unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"

"""Finding the rows before and after each block of bars, from the metadata of the stored segments."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from purgeline.warehouse.ingest.segments import StoredSegment, SymbolRange
from purgeline.warehouse.prices.neighbors import PreviousRow, is_large_move, is_reverted
from purgeline.warehouse.timestamps import DAY


@dataclass(frozen=True)
class BlockNeighbors:
    """Each symbol's last row before a block, and its next close if the block's last close may be a bad price."""

    previous_rows: dict[str, PreviousRow]
    next_closes: dict[str, float]


@dataclass(frozen=True)
class _BlockEdges:
    """One symbol's first close and last row in a block, and the close before that row, if the block has one."""

    first_close: float | None
    last_row: PreviousRow
    penultimate_close: float | None


def find_block_neighbors(blocks: Sequence[Iterable[tuple[StoredSegment, int]]]) -> list[BlockNeighbors]:
    """Return the neighbors of each of `blocks`, which are in time order, and list segments with their bar intervals."""
    neighbors = [BlockNeighbors({}, {}) for _ in blocks]
    latest: dict[str, tuple[BlockNeighbors, _BlockEdges]] = {}
    for block_neighbors, segments in zip(neighbors, blocks, strict=True):
        for symbol, edges in _get_block_edges(segments).items():
            if symbol in latest:
                block_neighbors.previous_rows[symbol] = _link_blocks(symbol, *latest[symbol], edges.first_close)
            latest[symbol] = block_neighbors, edges
    return neighbors


def _link_blocks(symbol: str, earlier: BlockNeighbors, edges: _BlockEdges, next_close: float | None) -> PreviousRow:
    """Give the `earlier` block `next_close` if it needs it, and return the row that precedes the later block."""
    row = edges.last_row
    reference_close = edges.penultimate_close or (earlier.previous_rows.get(symbol) or row).close
    if next_close is None or not is_large_move(reference_close, row.close):
        return row
    earlier.next_closes[symbol] = next_close
    # A close that reverts may have been rejected, so the later block must not start from it.
    is_doubtful = is_reverted(reference_close, row.close, next_close)
    return row._replace(close=reference_close, log_range=None, is_session=False) if is_doubtful else row


def _get_block_edges(segments: Iterable[tuple[StoredSegment, int]]) -> dict[str, _BlockEdges]:
    ranges_by_symbol: dict[str, list[tuple[SymbolRange, int]]] = {}
    for segment, interval in segments:
        for symbol, symbol_range in segment.symbols.items():
            ranges_by_symbol.setdefault(symbol, []).append((symbol_range, interval))
    edges = {}
    for symbol, ranges in ranges_by_symbol.items():
        *earlier_ranges, (last_range, interval) = sorted(ranges, key=lambda entry: entry[0].last)
        first_range, _ = min(ranges, key=lambda entry: entry[0].first)
        last_row = last_range.last_row or PreviousRow(last_range.last, last_range.close)
        penultimate_close = last_range.penultimate_close or (earlier_ranges[-1][0].close if earlier_ranges else None)
        edges[symbol] = _BlockEdges(
            first_range.first_close, last_row._replace(is_session=interval >= DAY), penultimate_close
        )
    return edges

"""The column lineage graph, laid out from source files on the left to predictions on the right."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from starlette.responses import Response

from purgeline.assets.tracing.query_results import ColumnNode
from purgeline.explorer.request_context import RequestContext
from purgeline.warehouse.settings import look_up_name

_RANKS = {"file": 0, "bar": 1, "input": 2, "label": 2, "model": 3, "prediction": 4}
# For each rank: its heading, the width of its nodes and the gap after them, in pixels.
_RANK_LAYOUTS = (
    ("Files", 125, 36),
    ("Bars", 125, 125),
    ("Inputs and labels", 185, 125),
    ("Models", 160, 36),
    ("Forecasts", 195, 0),
)
_ROW_HEIGHT = 25
_TOP_MARGIN = 26
_CHARACTER_WIDTH = 7
_ROWS_PER_SCREEN = 26


@dataclass(frozen=True)
class PositionedColumn:
    column: ColumnNode
    x: int
    y: int
    width: int

    @property
    def label(self) -> str:
        name = self.column.name
        max_length = self.width // _CHARACTER_WIDTH - 1
        return name if len(name) <= max_length else f"{name[: max_length - 1]}…"

    def format_edge_path(self, other: PositionedColumn) -> str:
        """Return the SVG path of the edge from this node to `other`."""
        start = self.x + self.width
        y = self.y + 10
        other_y = other.y + 10
        middle_x = (start + other.x) // 2
        return f"M{start} {y}C{middle_x} {y} {middle_x} {other_y} {other.x} {other_y}"


def render_columns_page(context: RequestContext) -> Response:
    columns_by_id = {column.id: column for column in context.tracer.columns(context.study)}
    children = defaultdict(list)
    for column in columns_by_id.values():
        for parent in column.parents:
            children[parent].append(column.id)
    selected = (
        look_up_name(name, columns_by_id, "column") if (name := context.get_optional_parameter("column")) else None
    )
    visible_columns = list(columns_by_id.values())
    if selected:
        related = _find_reachable(selected.id, lambda column_id: columns_by_id[column_id].parents) | _find_reachable(
            selected.id, children.__getitem__
        )
        visible_columns = [column for column in visible_columns if column.id in related]
    nodes = _compute_layout(visible_columns)
    edge_paths = []
    incident_edges = defaultdict[str, str](str)
    for name, node in nodes.items():
        for parent in filter(nodes.__contains__, node.column.parents):
            edge_paths.append(nodes[parent].format_edge_path(node))
            for end in (parent, name):
                incident_edges[end] += edge_paths[-1]
    return context.render_page(
        "columns",
        nodes=list(nodes.values()),
        curves="".join(edge_paths),
        touching=incident_edges,
        headings={node.x: _RANK_LAYOUTS[_RANKS[node.column.layer]][0] for node in nodes.values()},
        width=max((node.x + node.width for node in nodes.values()), default=0) + 2,
        height=max((node.y for node in nodes.values()), default=0) + _ROW_HEIGHT,
        chosen=selected,
    )


def _find_reachable(start: str, neighbours: Callable[[str], Iterable[str]]) -> set[str]:
    visited = {start}
    pending = [start]
    while pending:
        unvisited = set(neighbours(pending.pop())) - visited
        visited |= unvisited
        pending += unvisited
    return visited


def _compute_layout(columns: Sequence[ColumnNode]) -> dict[str, PositionedColumn]:
    """Position `columns`.

    A column with a parent of the same rank, such as a stacked model, goes one stack further right.
    """
    columns_by_id = {column.id: column for column in columns}

    @cache
    def get_stack_key(name: str) -> tuple[int, int]:
        rank = _RANKS[columns_by_id[name].layer]
        parent_depths = [
            get_stack_key(parent)[1]
            for parent in columns_by_id[name].parents
            if parent in columns_by_id and _RANKS[columns_by_id[parent].layer] == rank
        ]
        return rank, max(parent_depths, default=-1) + 1

    stacks = defaultdict(list)
    for column in columns:
        stacks[get_stack_key(column.id)].append(column)
    max_stack_size = max(map(len, stacks.values()), default=0)
    nodes = dict[str, PositionedColumn]()
    x = 2
    for key, stack in sorted(stacks.items()):
        _, width, gap = _RANK_LAYOUTS[key[0]]
        # Stacks are centred within at most one screen, so that short ones stay visible in a tall graph.
        top = _TOP_MARGIN + max(0, min(max_stack_size, _ROWS_PER_SCREEN) - len(stack)) * _ROW_HEIGHT // 2
        nodes |= {
            column.id: PositionedColumn(column, x, top + index * _ROW_HEIGHT, width)
            for index, column in enumerate(stack)
        }
        x += width + gap
    return nodes

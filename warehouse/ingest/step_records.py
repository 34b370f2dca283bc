"""The arguments and notes of the dataset steps."""

from typing import Annotated

from pydantic import Field, JsonValue

from purgeline.warehouse.ingest.assembly import BarBlockSettings
from purgeline.warehouse.ingest.segments import StoredSegment
from purgeline.warehouse.prices.jumps import UnexplainedJump
from purgeline.warehouse.store.step_records import BlockArguments, BlockNotes, ManifestNotes

# (symbol, open time of the first bar that the action affects, price factor, volume factor)
AdjustmentFactor = tuple[str, int, float, float]
# (fingerprint of the file's block, row offset, row count, bar interval, open time of the first unfinished bar)
SegmentReference = tuple[str, int, int, int, int | None]


class FileArguments(BlockArguments):
    """`mtime` is the source file's modification time, and `first_mtime` that at which its content was first read.

    Both are in microseconds since the epoch.
    """

    mtime: Annotated[int, Field(alias="saved")]
    first_mtime: int | None = None

    @property
    def content_mtime(self) -> int:
        """The modification time of the content, which copying or touching the file does not change."""
        return self.mtime if self.first_mtime is None else self.first_mtime


class FileSummaryNotes(BlockNotes):
    """`headers` has the file's name for each column read, and `warning` is about timestamp alignment.

    `invalid_columns` has, by reject reason, the column at fault in the first row rejected for it.
    """

    headers: dict[str, str] = Field(default_factory=dict)
    invalid_columns: dict[str, str] = Field(default_factory=dict)
    warning: Annotated[str | None, Field(alias="doubt")] = None


class FileNotes(FileSummaryNotes):
    """`interval` is the file's bar interval in microseconds, and `columns` are its value columns."""

    interval: int
    is_clock_grid: bool = False
    columns: list[str]
    segments: Annotated[list[StoredSegment], Field(alias="pieces")]


class FilesManifestNotes(ManifestNotes):
    file_count: Annotated[int, Field(alias="files")]


class ReaderArguments(BlockArguments):
    """`reader_settings` are the dataset settings that parse the source files again. They are lineage only."""

    reader_settings: Annotated[dict[str, JsonValue], Field(alias="reading")]


class BarsArguments(ReaderArguments):
    """`segment_symbols` has each segment's symbol, or None if it has several, so that a trace can skip other files."""

    segments: Annotated[list[SegmentReference], Field(alias="pieces")]
    settings: Annotated[BarBlockSettings, Field(alias="setting")]
    segment_symbols: Annotated[list[str | None], Field(alias="only")]


class BarsNotes(BlockNotes):
    """`unexplained_jumps` are the possible splits and the unconfirmed last prices."""

    unexplained_jumps: tuple[UnexplainedJump, ...] = ()
    factors: tuple[AdjustmentFactor, ...] = ()


class BarsManifestNotes(ManifestNotes):
    """`reject_counts` is the number of rejected source rows, by reason."""

    simulated: bool
    rows_read: Annotated[int, Field(alias="rows read")]
    reject_counts: Annotated[dict[str, int], Field(alias="left out")]


class InstrumentsManifestNotes(ManifestNotes):
    """`missing_symbols` have bars, but no row in the instruments table."""

    missing_symbols: Annotated[list[str], Field(alias="undescribed")]

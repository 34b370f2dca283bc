"""Conversion of the sheets of an `.xlsx` workbook to CSV, so that one header parser serves both formats."""

from pathlib import Path
from zipfile import BadZipFile, ZipFile

import polars as pl

from purgeline.warehouse.errors import DataError
from purgeline.warehouse.ingest.archives import require_plausible_size

# A cell with only a time of day is read as that time on the spreadsheet's epoch date.
_EPOCH_DATE = r"^(1899-12-3[01]|1904-01-01) "


def is_workbook(path: Path) -> bool:
    """Return whether the file at `path` is an Office Open XML workbook."""
    try:
        with ZipFile(path) as archive:
            return "xl/workbook.xml" in archive.namelist()
    except BadZipFile:
        return False


def convert_sheets_to_csv(path: Path, file: str, max_expansion: float) -> dict[str, bytes]:
    """Return each visible, non-empty sheet of the workbook at `path` by name, with one CSV line per sheet row.

    Raise a DataError that names `file` if it is corrupt or expands to more than `max_expansion` times its size.
    """
    import fastexcel

    with ZipFile(path) as archive:
        require_plausible_size(
            file, sum(info.file_size for info in archive.infolist()), path.stat().st_size, max_expansion
        )
    sheets = {}
    try:
        workbook = fastexcel.read_excel(path.read_bytes())
        for name in workbook.sheet_names:
            sheet = workbook.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")
            if sheet.visible == "visible" and sheet.width:
                numbers = workbook.load_sheet(name, header_row=None, skip_rows=0, dtypes="float").to_polars()
                cells = pl.DataFrame(map(_format_cells, sheet.to_polars(), numbers, strict=True))
                sheets[name] = cells.write_csv(include_header=False).encode()
    except fastexcel.FastExcelError as error:
        raise DataError(f"{file} cannot be read as a workbook. {str(error).splitlines()[0]}") from error
    return sheets


def _format_cells(text: pl.Series, numbers: pl.Series) -> pl.Series:
    """Return `text` on single lines, with the full precision of `numbers`, which fastexcel rounds in `text`."""
    is_rounded = (text.cast(pl.Float64, strict=False) != numbers).fill_null(False)
    exact_text = numbers.cast(pl.String).zip_with(is_rounded, text)
    return exact_text.str.replace_all(r"[\r\n]+", " ").str.replace(_EPOCH_DATE, "")

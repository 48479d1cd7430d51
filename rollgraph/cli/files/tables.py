"""Finds the header of a CSV or TSV file, and reads the records below it."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

DELIMITERS = ",;\t|"
NO_DELIMITER = "\0"  # for a table of one column, whose text may well have commas
MAX_TITLE_ROWS = 20
# A blank row with any of the delimiters, or Excel's hint of which one is used.
_NO_CONTENT = re.compile(rf"[{DELIMITERS} ]*|sep=.", re.IGNORECASE)


class Record(NamedTuple):
    line: int  # the first one, counted from 1
    cells: list[str]
    delimiter: str

    @property
    def width(self) -> int:
        """The number of cells, up to the last one that is not blank."""
        return max(n for n, cell in enumerate(self.cells, 1) if cell.strip())

    @property
    def padded(self) -> bool:
        return any(cell != cell.strip() for cell in self.cells[1:])


def fold(name: str) -> str:
    """A column's name, in the form that names are compared in."""
    return name.strip().casefold()


def no_column(wanted: tuple[str, ...], names: list[str]) -> str:
    missing = f"there is no column {wanted[0]!r}"
    return f"{missing}; pass --column with one of {', '.join(f'{n!r:.60}' for n in names[:20])}"


def records(
    lines: list[str], wanted: tuple[str, ...], is_tsv: bool
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each record's line, and its cells by column. `wanted` has the names for the prompts'."""
    csv.field_size_limit(2**31 - 1)
    header = _header(lines, wanted)
    if header is None:
        return
    delimiter = header.delimiter if len(header.cells) > 1 else NO_DELIMITER
    # A table that was typed as `id, prompt` has such spaces in every record. In any other
    # table they belong to the text, as the indentation of code does.
    padded = header.padded
    parsed = _parse(lines, delimiter, header.line, padded, strict=True)
    names = [name.strip() for name in next(parsed).cells]
    for name, count in Counter(names).items():
        if name and count > 1:
            raise ValueError(f"line {header.line}: two columns have the name {name!r}")
    keys = [name or f"column {n}" for n, name in enumerate(names, 1)]
    named = set(names)
    if taken := [key for key, name in zip(keys, names, strict=True) if not name and key in named]:
        raise ValueError(f"line {header.line}: {taken[0]} needs a name")
    has_tabs = delimiter == "\t" or (is_tsv and delimiter == NO_DELIMITER)
    for line, cells, _ in parsed:
        if padded:
            cells = [cell.strip(" ") for cell in cells]
        if [cells[0].removeprefix("\ufeff"), *cells[1:]] == names:
            if len(names) > 1:  # the file was joined from several
                continue
            raise ValueError(f"line {line}: it repeats the header; remove it, or rename the column")
        if doubt := _doubt(cells, names, delimiter, has_tabs):
            raise ValueError(f"line {line}: {doubt}")
        cells += [""] * (len(names) - len(cells))
        columns = zip(keys, names, cells, strict=False)
        yield line, {key: cell for key, name, cell in columns if name or cell}


def _doubt(cells: list[str], names: list[str], delimiter: str, has_tabs: bool) -> str | None:
    """Why a record may not be the row that its author meant, if there is a reason."""
    if any(cell.strip() for cell in cells[len(names) :]):
        return (
            f"it has {len(cells)} cells for {len(names)} columns; "
            f"text with {delimiter!r} in it needs quotes"
        )
    if len(cells) == 1 and any(names[1:]):
        return (
            f"it has 1 cell for {len(names)} columns; text of several lines needs quotes, "
            f"and an empty cell needs its {delimiter!r}"
        )
    # Many programs write TSV with no quoting, so there a quote may be a part of the text.
    if has_tabs and any("\n" in cell and ("\t" in cell or len(names) == 1) for cell in cells):
        return "its quotes enclose lines that may be rows; save the file as CSV or JSON Lines"
    return None


def _parse(
    lines: list[str], delimiter: str, first_line: int, padded: bool, strict: bool
) -> Iterator[Record]:
    """The records that are not blank."""
    source = (line + "\n" for line in itertools.islice(lines, first_line - 1, None))
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=padded, strict=strict)
    line = first_line
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield Record(line, cells, delimiter)
            line = first_line + reader.line_num
    except csv.Error:
        raise ValueError(
            f"line {line}: its quotes do not pair up; put a cell that has quotes inside "
            "quotes, and double its own"
        ) from None


def _header(lines: list[str], wanted: tuple[str, ...]) -> Record | None:
    """The first record that names the column, with any delimiter. None if the file is blank."""
    top = [
        record
        for delimiter in DELIMITERS
        for record in itertools.islice(
            _parse(lines, delimiter, 1, padded=False, strict=False), MAX_TITLE_ROWS + 1
        )
        if not _NO_CONTENT.fullmatch(lines[record.line - 1])
    ]
    top.sort(key=lambda record: (record.line, -len(record.cells)))
    if not top:
        return None
    for header in top:
        # Here the quotes are still on a name that follows a space.
        if any(fold(cell.strip(' "')) in wanted for cell in header.cells):
            break
    else:
        if len(top[0].cells) == 1:  # it may be a prompt
            raise ValueError(
                f"line {top[0].line}: no column is named {wanted[0]!r}; "
                "add a header, or pass --column"
            )
        raise ValueError(f"line {top[0].line}: {no_column(wanted, top[0].cells)}")
    above = (record for record in top if record.line < header.line)
    for line, group in itertools.groupby(above, lambda record: record.line):
        readings = list(group)
        if not _is_title(readings, header, chosen=len(wanted) == 1):
            raise ValueError(
                f"line {line}: {no_column(wanted, readings[0].cells)}; or, if line "
                f"{header.line} is the header, remove the lines above it"
            )
    return header


def _is_title(readings: list[Record], header: Record, chosen: bool) -> bool:
    """Whether a line above `header` cannot be the real header, with that record as its data.

    `readings` has the line under each delimiter. `chosen` says that the user named the column.
    """
    divided = {record.delimiter: record for record in readings if len(record.cells) > 1}
    if not divided:
        # It could head a single column, in which a word, or a sentence with commas, is text.
        return chosen or (len(header.cells) > 1 and not header.padded)
    return header.delimiter in divided and divided[header.delimiter].width < header.width

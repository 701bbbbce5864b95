"""Result tables: read, joined, and written as CSV or for a terminal.

python -m aowkit.tables out/table2.csv
"""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from aowkit import aggregation, console, files
from aowkit.rows import FLAG_COLUMNS, Row, format_cells, get_columns

TEXT_COLUMNS = {"dataset", "start", "attack", "suspect", "key", *FLAG_COLUMNS}  # these can hold a user's own words
MAX_CELL_LENGTH = 2**28  # a cell of hits has a digit for each user
SPREADSHEET_VALUE = re.compile(r"[\s=+\-@']|[\d.,:/eE%$ +-]+$|(?i:true|false)$|[A-Za-z]{3}[- ]?\d+$")


def escape_for_spreadsheet(text: str) -> str:
    """An apostrophe stops a spreadsheet from running text as a formula, or rewriting it as a number or date."""
    return "'" + text if SPREADSHEET_VALUE.match(text) else text


def write_table(path: str | Path, rows: Sequence[Row]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, get_columns(rows), lineterminator="\n")
    writer.writeheader()
    for cells in map(format_cells, rows):
        writer.writerow(cells | {column: escape_for_spreadsheet(cells[column]) for column in TEXT_COLUMNS & set(cells)})
    files.write_text(path, text.getvalue())


def read_table(path: str | Path) -> list[Row]:
    csv.field_size_limit(MAX_CELL_LENGTH)
    with open(path, newline="", encoding="utf-8") as file:
        return [
            {column: cell.removeprefix("'") for column, cell in row.items() if column}
            for row in csv.DictReader(file, restval="")
        ]


def print_table(rows: Sequence[Row]) -> None:
    """Print aligned columns, with each heading wrapped at its underscores to keep the table narrow."""
    columns = get_columns(rows)
    headings = [column.split("_") for column in columns]
    heading_height = max(map(len, headings), default=0)
    cells_by_column = [
        [""] * (heading_height - len(heading)) + heading + [format_cells(row).get(column, "") for row in rows]
        for column, heading in zip(columns, headings, strict=True)
    ]
    widths = [max(map(len, cells)) for cells in cells_by_column]
    for line in zip(*cells_by_column, strict=True):
        print("  ".join(cell.rjust(width) for cell, width in zip(line, widths, strict=True)).rstrip())
    if any(row.get("dataset") == "synthetic" for row in rows):
        print(
            "The synthetic dataset is generated: its figures show that the pipeline runs, and nothing about real data."
        )


def get_dataset_directory(table_path: Path) -> str:
    """The DATASET of runs/DATASET/RUN/table.csv, which may also be in a subdirectory of RUN."""
    candidates = (parent.name for parent in table_path.parents if parent.parent.name == "runs")
    return next(candidates, table_path.parent.parent.name)


def join_tables(paths: Sequence[Path]) -> list[Row]:
    """Two datasets of one name are labeled by their directories, or they would be averaged as seeds."""
    rows = [(get_dataset_directory(path), row) for path in paths for row in read_table(path)]
    directories = defaultdict(set)
    for directory, row in rows:
        directories[row.get("dataset")].add(directory)
    return [
        row | {"dataset": directory} if len(directories[row.get("dataset")]) > 1 else row for directory, row in rows
    ]


def main() -> None:
    parser = console.create_parser(__doc__)
    add = parser.add_argument
    add("tables", nargs="+", type=Path, help="CSV files that make wrote")
    add("--out", type=Path, help="the CSV file to join them in (default: print them)")
    add("--summarise", action="store_true", help="also write OUT-mean.csv")
    add("--cost", action="store_true", help="pool the users' hits into each scheme's cost")
    add("--beside", type=Path, metavar="DIRECTORY", help="compare with the tables of the same names there")
    args = parser.parse_args()
    rows = [] if args.beside else join_tables(args.tables)
    for path in args.tables if args.beside else ():
        rows += aggregation.compare_with_paper(path.stem, read_table(path), read_table(args.beside / path.name))
    if args.cost:
        rows = aggregation.pool_costs(rows)
    if not args.out:
        print(f"{args.tables[0]}:")
        print_table(rows)
        return
    write_table(args.out, rows)
    if args.summarise:
        write_table(args.out.with_stem(f"{args.out.stem}-mean"), aggregation.average_over_seeds(rows))


if __name__ == "__main__":
    console.run_main(main)

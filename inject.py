"""Copy a log and add watermark users to it, so that any trainer learns the watermark.

    python inject.py clicks.csv --key owner.key --out marked.csv

The original rows stay byte for byte. The added users' ids go to marked.csv.users. Only you can read either file.
"""

import argparse
import random
from collections.abc import Iterable
from pathlib import Path

from aowkit import console, files
from aowkit.console import InputError
from aowkit.keys import Key
from aowkit.keystore import hash_json
from aowkit.logs import columns, delimited, events, reader, sequence_file, writer
from aowkit.logs.injected_rows import RowGenerator
from aowkit.logs.injected_users import generate_users, summarize_log
from aowkit.logs.options import add_reader_arguments, create_reader_options
from aowkit.logs.table import detect_format
from aowkit.logs.text_file import TextFile


def format_log_rows(rows: Iterable[list[str]], layout: columns.Layout, file: TextFile) -> str:
    table = layout.table
    if table.file_format != "delimited":
        return writer.format_json_lines(rows, layout, file)
    first_line_number, _ = table.sample[0]
    return writer.format_delimited(rows, table.delimiter, file.read_first_lines(first_line_number)[-1])


def parse_arguments() -> argparse.Namespace:
    parser = console.create_parser(__doc__)
    add = parser.add_argument
    add("log", type=Path, help="an interaction log or a sequence file")
    add("--key", required=True, help="best a spread key, from an oracle trained on this log")
    add("--out", type=Path, required=True, help="the copy to write")
    copies_help = "of each sequence (default: a fifth of its item's rows, at least 40)"
    add("--copies", type=console.parse_positive_int, help=copies_help)
    add("--set", action="append", metavar="COLUMN=VALUE", help="this value in every added row, as event=purchase")
    add_reader_arguments(parser)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    users_path = f"{args.out}.users"
    for path in args.out, users_path:
        files.check_output_path(path, args.log, args.key)
    key = Key.load_probe_key(args.key)
    file = TextFile(args.log, args.encoding, args.member)
    options = create_reader_options(args)
    if detect_format(file) == "Parquet":
        raise InputError(f"inject.py cannot write Parquet; save {args.log} as CSV or JSON Lines, and inject into that")

    generator = random.Random(hash_json(["aow-inject", key.secret.hex()]))
    if reader.is_interaction_log(file, options):
        layout = columns.find_layout(file, options)
        summary = summarize_log(events.iter_log_events(layout, options.drop_incomplete))
        users = generate_users(key, summary, args.copies, generator)
        fixed_values = columns.parse_column_values(layout.table, args.set, "--set")
        row_generator = RowGenerator(summary, layout, fixed_values, generator)
        rows = [row for user, history in users.items() for row in row_generator.generate_rows(user, history)]
        appended_text = format_log_rows(rows, layout, file)
        console.log_message(f"the first added row is {appended_text.splitlines()[0]!r}; --set changes a column")
    else:
        summary = summarize_log(sequence_file.iter_events(file, options.delimiter))
        users = generate_users(key, summary, args.copies, generator)
        rows = [[user, *history] for user, history in users.items()]
        delimiter = delimited.parse_delimiter(options.delimiter or " ")
        appended_text = writer.format_delimited(rows, delimiter, file.read_first_lines(1)[0])
    writer.write_extended_copy(file, appended_text, args.out)
    files.write_text(users_path, "".join(f"{user}\n" for user in users), private=True)
    event_count = sum(map(len, users.values()))
    print(
        f"added {event_count:,} rows ({event_count / summary.item_counts.total():.2%}) "
        f"for {len(users):,} users ({len(users) / len(summary.users):.2%}), listed in {users_path}"
    )


if __name__ == "__main__":
    console.run_main(main)

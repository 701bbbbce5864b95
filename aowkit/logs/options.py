"""What a user can tell the log reader, in Python and on the command line."""

import argparse
from dataclasses import dataclass, fields

from aowkit import console
from aowkit.console import InputError

DEFAULT_MIN_COUNT = 5  # the paper's filter
OPTION_CHOICES = {"ties": ["file", "reverse"], "na_ids": ["keep", "drop"], "format": ["log", "sequences"]}


@dataclass(frozen=True)
class ReaderOptions:
    """The flags below explain each field. A column is a name, or a number from 1."""

    user_column: str | None = None
    item_column: str | None = None
    time_column: str | None = None
    time_format: str | None = None
    delimiter: str | None = None
    keep: list[str] | None = None
    drop_incomplete: bool = False
    na_ids: str | None = None
    ties: str | None = None
    encoding: str | None = None
    member: str | None = None
    format: str | None = None

    def __post_init__(self) -> None:
        for name, choices in OPTION_CHOICES.items():
            if getattr(self, name) not in (None, *choices):
                raise InputError(f"{name}={getattr(self, name)!r} is not one of {', '.join(choices)}")


def add_reader_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("for a log that needs them").add_argument
    add("--user-column", metavar="COLUMN", help="a name, or a number from 1")
    add("--item-column", metavar="COLUMN", help="a name, or a number from 1")
    add("--time-column", metavar="COLUMN", help="a name or a number; several as date+time; or none for file order")
    add("--time-format", metavar="FORMAT", help="as for strptime, such as '%%d/%%m/%%Y %%H:%%M'")
    add("--ties", choices=OPTION_CHOICES["ties"], help="the order of a user's rows that have the same time")
    add("--keep", action="append", metavar="COLUMN=VALUES", help="read only these rows, as event=cart,purchase")
    add("--drop-incomplete", action="store_true", help="drop and count rows without a user, an item or a time")
    add("--na-ids", choices=OPTION_CHOICES["na_ids"], help="whether ids such as NA and null are real")
    add("--delimiter", help="one character, tab, space or ::")
    add("--encoding", help="default: UTF-8")
    add("--member", help="which file of a zip to read")
    add("--format", choices=OPTION_CHOICES["format"], help="a row per event, or a line per user")


def add_filter_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    min_count_help = f"drop rarer items, then users (default: {DEFAULT_MIN_COUNT} for a log)"
    add("--min-count", type=console.parse_positive_int, help=min_count_help)
    add("--merge-repeats", action="store_true", help="count a user's consecutive rows of one item as one event")


def create_reader_options(args: argparse.Namespace) -> ReaderOptions:
    return ReaderOptions(**{option.name: getattr(args, option.name) for option in fields(ReaderOptions)})

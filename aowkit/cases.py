"""The models that one table is made of, as make names them on the command line."""

import argparse
import shlex
from dataclasses import dataclass
from pathlib import Path

from aowkit import console
from aowkit.console import InputError
from aowkit.rows import FLAG_COLUMNS, Row


@dataclass(frozen=True, eq=False)
class Case:
    """One model, the key to test it with, and the labels of its row."""

    model_path: Path
    key_path: Path | None
    labels: dict[str, str]

    def get_key_path(self) -> Path:
        if self.key_path is None:
            raise InputError(f"this table needs a key after --case {self.model_path}")
        return self.key_path


def parse_case(words: list[str]) -> Case:
    """From MODEL [KEY] [LABEL=VALUE ...]."""
    paths = [Path(word) for word in words if "=" not in word]
    if len(paths) not in (1, 2):
        raise InputError(f"--case takes MODEL [KEY] [LABEL=VALUE ...], not {shlex.join(words)}")
    labels = dict(word.split("=", 1) for word in words if "=" in word)
    return Case(paths[0], paths[1] if len(paths) > 1 else None, labels)


def parse_report_arguments(description: str | None, report_names: list[str]) -> argparse.Namespace:
    parser = console.create_parser(description)
    add = parser.add_argument
    add("report", choices=report_names)
    add("--case", nargs="+", action="append", default=[], metavar="WORD", help="MODEL [KEY] [LABEL=VALUE ...]")
    add("--data", required=True, help="the run's prepared dataset")
    add("--out", required=True, help="the file to write")
    add("--model", default="bert4rec", help="to label the rows")
    add("--profile", default="fast", help="to label the rows")
    add("--seed", type=console.parse_seed, default=0, help="to label the rows, and for Table 7's keys")
    add("--keys", type=console.parse_positive_int, help="in Table 7, for each oracle, or in the audit")
    for column in FLAG_COLUMNS:
        add(console.to_flag(column), default="", metavar="FLAGS", help="to label the rows")
    console.add_device_argument(parser)
    args = parser.parse_args()

    override_parser = argparse.ArgumentParser(allow_abbrev=False)  # train.py's flags may override these three
    for flag in "--model", "--profile", "--device":
        override_parser.add_argument(flag)
    override_parser.parse_known_args(shlex.split(args.train_flags), args)
    return args


def get_run_labels(args: argparse.Namespace, dataset_name: str) -> Row:
    labels = {"dataset": dataset_name, "model": args.model, "profile": args.profile, "seed": args.seed}
    flags = {column: getattr(args, column) for column in FLAG_COLUMNS if getattr(args, column)}
    return labels | {"seen_items": "ranked"} | flags

"""Prepare a dataset from a preset, a sequence file or your own interaction log.

python data.py prepare ml-1m --out ml-1m.npz
python data.py prepare clicks.csv --out clicks.npz
python data.py show clicks.npz
"""

import argparse
import csv
import json
import sys
from pathlib import Path

from aowkit import console, files, synthetic
from aowkit.logs import presets, reader
from aowkit.logs.dataset import Dataset
from aowkit.logs.options import ReaderOptions, add_filter_arguments, add_reader_arguments, create_reader_options


def prepare(
    source: str,
    data_dir: str | Path = "downloads",
    min_count: int | None = None,
    merge_repeats: bool = False,
    options: ReaderOptions = ReaderOptions(),
    seed: int = 0,
) -> Dataset:
    """Section 4.1: each user's items in time order, without items and then users that have under five events."""
    path = presets.resolve_source(source, Path(data_dir), may_download=True)
    if path is None:
        return synthetic.generate_dataset(seed=seed)
    if source in presets.PRESETS:
        return presets.read_preset(source, path, min_count, merge_repeats)
    _, dataset = reader.read_dataset(path, options, min_count, merge_repeats)
    return dataset


def run_prepare(args: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    options = create_reader_options(args)
    unused_flags = ["min_count", "merge_repeats"] if args.source == "synthetic" else ["seed"]
    if args.source in ("synthetic", *presets.PRESETS):
        unused_flags += vars(options)
    console.reject_unused_flags(args, parser, unused_flags, f"on {args.source}")
    files.check_output_path(args.out, presets.resolve_source(args.source, args.data_dir, may_download=False))
    dataset = prepare(args.source, args.data_dir, args.min_count, args.merge_repeats, options, args.seed)
    dataset.save(args.out)
    template = "{name}: {users:,} users, {items:,} items, {interactions:,} interactions"
    print(json.dumps(dataset.summary) if args.json else template.format(**dataset.summary))


def main() -> None:
    parser = console.create_parser(__doc__)
    add_command = parser.add_subparsers(required=True, dest="command").add_parser

    prepare_parser = add_command("prepare", help="write a prepared dataset")
    add = prepare_parser.add_argument
    add("source", metavar="NAME_OR_FILE", help=f"a file, synthetic, {', '.join(presets.PRESETS)}")
    add("--out", required=True, help="the prepared file to write")
    add("--seed", type=console.parse_seed, default=0, help="for the synthetic dataset (default: 0)")
    add("--json", action="store_true", help="print the counts as JSON")
    console.add_skip_unused_argument(prepare_parser)
    add_filter_arguments(prepare_parser)
    add_reader_arguments(prepare_parser)

    add_command("show", help="print a prepared dataset as a sequence file").add_argument("data", metavar="DATA")

    locate_parser = add_command("locate", help="print the files that `prepare` would read")
    locate_parser.add_argument("sources", metavar="NAME_OR_FILE", nargs="+")
    locate_parser.add_argument("--download", action="store_true", help="first download the presets that are missing")
    for command_parser in prepare_parser, locate_parser:
        command_parser.add_argument(
            "--data-dir", type=Path, default="downloads", help="of presets (default: downloads)"
        )
    args = parser.parse_args()

    if args.command == "prepare":
        run_prepare(args, prepare_parser)
    elif args.command == "show":
        writer = csv.writer(sys.stdout, delimiter=" ", lineterminator="\n")
        writer.writerows([user, *items] for user, items in Dataset.load(args.data).iter_histories())
    else:
        for source in args.sources:
            if path := presets.resolve_source(source, args.data_dir, args.download):
                print(path)


if __name__ == "__main__":
    console.run_main(main)

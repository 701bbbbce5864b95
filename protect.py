"""Beyond the paper: from an interaction log to a model to ship, watermarked with grain.

make protect LOG=clicks.csv
make protect LOG=clicks.csv CONTINUE=1
"""

import argparse
import copy
import json
import math
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import torch

import checkpoints
import mark
import profiles
import train
from aowkit import console, files
from aowkit.aggregation import RelativeChange, compute_relative_change
from aowkit.console import InputError
from aowkit.evidence import format_p_value
from aowkit.grain.design import MAX_TOP10_CHANGE
from aowkit.grain.keys import GrainKey
from aowkit.items import CatalogSummary
from aowkit.keystore import GRAIN_VERSION
from aowkit.logs import reader
from aowkit.logs.dataset import Dataset
from aowkit.logs.options import add_filter_arguments, add_reader_arguments, create_reader_options
from aowkit.nn.device import initialize_device
from aowkit.nn.resume import ResumeFile
from aowkit.nn.sequences import Sequences
from aowkit.nn.serving import Service
from aowkit.releases import MODEL_FILENAME, ORACLE_FILENAME, ReleaseDirectory, sanitize_filename

HELD_OUT_FRACTION = 0.2  # of each user's events, in the trial that measures the cost
MAX_TRIAL_CASES = 200_000  # more would narrow the interval too little to be worth their time
MAX_REPEAT_FRACTION = 0.05  # if more events repeat one of the user's earlier items, seen items are recommended too
MAX_RECALL_LOSS = 5  # percent; a larger loss, whose interval excludes 0, blocks the release
MAX_USEFUL_MARGIN = 5  # percent; a wider interval says too little about a cost that is usually under 2
TARGET_TOP10_CHANGE = MAX_TOP10_CHANGE - 0.01  # a margin for users other than the measured ones
STRENGTH_MARGIN = 0.95
MAX_MEASURED_HISTORIES = 4000
# release.json records every other argument, and a change to one of those makes a new release.
UNRECORDED_ARGUMENTS = {"log", "out", "key", "name", "continues", "device", "skip_unused"}
RECORDED_ARGUMENT_NAMES = {  # where they differ from the flags' names
    "lr": "rate",
    "batch_size": "rows",
    "num_generated_sequences": "walks",
    "generated_length": "walk_length",
}

Trainer = Callable[[Dataset], Service]


def compute_repeat_fraction(dataset: Dataset) -> float:
    user_indices = np.arange(len(dataset.users)).repeat(dataset.lengths)
    return 1 - len(np.unique(user_indices * len(dataset.items) + dataset.events)) / len(dataset.events)


def measure_top10_change(unmarked: Service, watermarked: Service, histories: Sequences) -> float:
    histories = histories[:: math.ceil(len(histories) / MAX_MEASURED_HISTORIES)]
    old_items = unmarked.compute_top_k(histories, 10)
    new_items = watermarked.compute_top_k(histories, 10)
    return 1 - (old_items[:, :, None] == new_items[:, None]).any(2).float().mean().item()


def create_watermarked_copy(unmarked: Service, users: Sequences) -> tuple[Service, GrainKey, float]:
    """Also returns the fraction of a served top 10 that changes.

    Grain sizes itself without the serving rules, and excluding seen items raises that fraction, so it is measured here.
    """
    strength = 1.0
    while True:
        watermarked = copy.deepcopy(unmarked)
        key = mark.add_grain(watermarked, strength)
        generated_histories = unmarked.encode_histories(key.reference.queries[:MAX_MEASURED_HISTORIES])
        change = max(
            measure_top10_change(unmarked, watermarked, histories) for histories in (users, generated_histories)
        )
        if change <= TARGET_TOP10_CHANGE:
            return watermarked, key, change
        strength *= STRENGTH_MARGIN * TARGET_TOP10_CHANGE / change


def encode_users(service: Service, dataset: Dataset) -> Sequences:
    return Sequences.from_dataset(dataset).remap_items(
        torch.tensor([service.item_index[item] for item in dataset.items])
    )


def measure_cost(dataset: Dataset, train_model: Trainer) -> tuple[float, RelativeChange]:
    """Train without each user's latest events. Return the unmarked Recall@10 on those, and grain's change to it."""
    users = Sequences.from_dataset(dataset)
    training_lengths = (users.lengths - (HELD_OUT_FRACTION * users.lengths).ceil().long()).clamp(min=1)
    training_events = users.take_first(training_lengths).flatten()
    unmarked = train_model(replace(dataset, events=training_events.numpy(), lengths=training_lengths.numpy()))
    users = encode_users(unmarked, dataset)
    watermarked, _, _ = create_watermarked_copy(unmarked, users.take_first(training_lengths))

    user_indices = torch.repeat_interleave(users.lengths)
    cases = users.get_prefixes()
    user_stride = math.ceil(int((users.lengths - training_lengths).sum()) / MAX_TRIAL_CASES)
    is_selected = (cases.lengths > training_lengths[user_indices]) & (user_indices % user_stride == 0)
    user_indices = user_indices[is_selected] // user_stride
    cases = cases[is_selected]

    def count_hits_by_user(service: Service) -> list[float]:
        return np.bincount(user_indices, service.rank_last_items(cases) <= 10).tolist()

    unmarked_hits = count_hits_by_user(unmarked)
    return 100 * sum(unmarked_hits) / len(cases), compute_relative_change(
        unmarked_hits, count_hits_by_user(watermarked)
    )


def describe_model(service: Service, logged_items: list[str]) -> list[str]:
    known_count = sum(service.item_index[item] >= 0 for item in logged_items)
    coverage = f"The model knows {known_count:,} of the log's {len(logged_items):,} items"
    if known_count < len(service.items):
        coverage += f", and {len(service.items) - known_count:,} more from earlier releases"
    if known_count < len(logged_items):
        coverage += ". Rare ones are filtered out; PREPARE_FLAGS='--min-count 1' covers them all"
    seen_items = (
        "leaves out a user's seen items" if service.excludes_seen else "may repeat seen items, as these users do"
    )
    return [f"{coverage}.", f"It {seen_items}, and gives a new user the popular items."]


def describe_cost(recall: float | None, change: RelativeChange) -> str:
    interval = f"95% interval {change.low:+.1f}% to {change.high:+.1f}%"
    if not change.high - change.mean <= MAX_USEFUL_MARGIN:
        return f"Cost: this log is too small to measure it usefully. The change in Recall@10 has the {interval}."
    baseline = "" if recall is None else f" from {recall:.2f}"
    return f"Cost: the watermark changes Recall@10{baseline} by {change.mean:+.1f}% ({interval})."


def build_trainer(
    args: argparse.Namespace, inputs: dict[str, Any], directory: Path, dataset: Dataset, previous: Service | None
) -> Trainer:
    """Return a function that trains on all events of `dataset`, or of a part of it, continuing `previous` if given."""

    def train_model(part: Dataset) -> Service:
        console.log_message(f"training on {len(part.events):,} events")
        resume = ResumeFile(str(directory / f"training-{len(part.events)}"), (inputs, args.continues), [])
        architecture = train.get_architecture_arguments(args)
        recipe = profiles.create_recipe(args)
        device = initialize_device(args.device)
        service = train.train(
            part, recipe, init=previous, resume=resume, all_events=True, device=device, **architecture
        )
        if previous:
            return service  # it has kept its serving rules
        service = service.with_rule("popular", 1)  # for a new user
        return service.with_rule("exclude_seen") if compute_repeat_fraction(dataset) <= MAX_REPEAT_FRACTION else service

    return train_model


def create_release(args: argparse.Namespace, inputs: dict[str, Any], releases: ReleaseDirectory) -> None:
    """Train, watermark and verify a model. Only if it is fit to ship does it get a key and become a release."""
    releases.check_symlink_support()
    previous_number = releases.latest_number
    previous = checkpoints.load(releases.get_path(previous_number) / ORACLE_FILENAME) if previous_number else None
    continued = previous if args.continues else None
    known_items = continued.item_index if continued else None
    log, dataset = reader.read_dataset(
        args.log, create_reader_options(args), args.min_count, args.merge_repeats, known_items
    )
    if previous and not continued:  # two shops' logs of one name must not share their releases
        counts = dict(zip(dataset.items, np.bincount(dataset.events).tolist(), strict=True))
        advice = "name another OUT, or pass CONTINUE=1 if it holds only recent events"
        CatalogSummary.from_counts(previous.popularity).check_counts(
            counts, "the last release", f"{args.log} ({advice})"
        )

    staging_directory = releases.root / "unreleased"
    train_model = build_trainer(args, inputs, releases.root, dataset, continued)
    dataset.save(staging_directory / "data.npz")
    service = train_model(dataset)
    checkpoints.save(service, staging_directory / ORACLE_FILENAME)
    recall, change = measure_cost(dataset, train_model)
    cost = describe_cost(None if continued else recall, change)  # a continued model may have seen the trial's events
    if change.high < 0 and change.mean < -MAX_RECALL_LOSS:
        raise InputError(
            f"do not ship: the watermark clearly lowers recall, so nothing was released. {cost} "
            f"mark.py --strength 0.5 adds a fainter one to {staging_directory / ORACLE_FILENAME}"
        )

    service, key, top10_change = create_watermarked_copy(service, encode_users(service, dataset))
    cost += f" It replaces {top10_change:.1%} of a served top 10."
    evidence = mark.check_grain_is_detected(service, key)
    checkpoints.save(service, staging_directory / MODEL_FILENAME)
    key_path, key_tag = releases.choose_key_path(args.key)
    key.save(key_path)
    verdict = f"{key_path}: {evidence.verdict} (p = {format_p_value(evidence.log10_p_value)}). Hash: {key.commitment}"
    record = {
        "log": str(args.log),
        **inputs,
        "continues": previous_number if continued else None,
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "keys": {str(key_path): key.commitment},
        "key_tag": key_tag,
        "model_sha256": files.hash_path(staging_directory / MODEL_FILENAME),
        "summary": [*describe_model(service, log.items), cost, verdict],
    }
    releases.add_release(staging_directory, record)
    for path in releases.root.glob("*.resume"):
        path.unlink()


def parse_arguments() -> argparse.Namespace:
    parser = console.create_parser(__doc__)
    add = parser.add_argument
    add("log", type=Path, help="an interaction log or a sequence file")
    add("--out", type=Path, default=Path("out"), help="releases go under OUT/protect/NAME (default: out)")
    add("--name", help="of this series of releases (default: the log's file name)")
    add("--key", type=Path, help="release N's key is this, with .grain-N.key as its ending (default: keys/NAME.key)")
    add("--continue", dest="continues", action="store_true", help="start from the last release's unmarked model")
    add_filter_arguments(parser)
    add_reader_arguments(parser)
    train.add_architecture_arguments(parser)
    profiles.add_recipe_arguments(parser)
    args = parser.parse_args()
    args.name = sanitize_filename(args.name or args.log.name)
    if not args.name.strip("."):
        raise InputError(f"the name {args.name!r} cannot name a directory; pass --name")
    args.key = args.key or Path("keys", f"{args.name}.key")
    if args.key.resolve().is_relative_to(args.out.resolve()):
        raise InputError("KEY must lie outside OUT, so that sharing or removing that directory never takes the key")
    return args


def main() -> None:
    args = parse_arguments()
    releases = ReleaseDirectory(args.out / "protect" / args.name)
    if args.continues and not releases.latest_number:
        raise InputError(f"{releases.root} has no release to continue; give NAME= the name of the earlier releases")
    flags = console.get_given_arguments(args, *sorted(vars(args).keys() - UNRECORDED_ARGUMENTS))
    flags = json.loads(json.dumps({RECORDED_ARGUMENT_NAMES.get(name, name): value for name, value in flags.items()}))
    inputs = {"key_version": GRAIN_VERSION, "log_sha256": files.hash_path(args.log), "flags": flags}
    with files.lock_directory(releases.root, mode=0o700):
        if not inputs.items() <= releases.read_latest_record().items():
            create_release(args, inputs, releases)
        releases.check_latest_release(args.key)
        print(*releases.read_latest_record()["summary"], sep="\n")
        print(
            f"Ship {releases.get_path(releases.latest_number) / MODEL_FILENAME}, and keep the files beside it private."
        )
        print("Keep the key secret, back it up, and publish its hash.")


if __name__ == "__main__":
    console.run_main(main)

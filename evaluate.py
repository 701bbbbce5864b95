"""Recall and NDCG over all items (section 4.1): utility on test items, and validity on a watermark.

python evaluate.py --model marked.pt --data ml-1m.npz --watermark owner.key
"""

import json
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

import checkpoints
from aow import Key, get_truncated_sequences
from aowkit import console
from aowkit.console import InputError
from aowkit.logs.dataset import Dataset
from aowkit.nn.device import initialize_device
from aowkit.nn.sequences import Sequences, split_leave_one_out
from aowkit.nn.serving import Service
from aowkit.provenance import hash_item_counts

CUTOFFS = (1, 5, 10, 20, 100)
HISTORIES_PER_CHUNK = 4096

Metrics = dict[str, float]


def compute_metrics(ranks: Tensor) -> Metrics:
    gains = 1 / torch.log2(ranks + 1)
    recall = {f"recall@{k}": (ranks <= k).double().mean().item() for k in CUTOFFS}
    ndcg = {f"ndcg@{k}": torch.where(ranks <= k, gains, 0).mean().item() for k in CUTOFFS}
    return recall | ndcg


def get_training_popularity(dataset: Dataset) -> dict[str, int]:
    """Each item's number of events, without the validation and test items."""
    counts = split_leave_one_out(Sequences.from_dataset(dataset)).training.count_items(len(dataset.items))
    return dict(zip(dataset.items, counts.tolist(), strict=True))


def hash_training_data(dataset: Dataset) -> str:
    return hash_item_counts(get_training_popularity(dataset))


def check_training_data(service: Service, dataset: Dataset) -> None:
    """Only the dataset that a model was trained on is known to have test items that the model has not seen."""
    if service.provenance.training_hash is None:
        cause = "the model, or one that it continues, was trained with --all-events, so no test item was held out"
    elif service.provenance.training_hash != hash_training_data(dataset):
        cause = f"the model was not trained on the training part of {dataset.name}, and may have seen its test items"
    else:
        return
    raise InputError(f"{cause}. To evaluate it all the same, pass --other-data (in Python, other_data=True)")


def compute_test_ranks(service: Service, dataset: Dataset, other_data: bool = False) -> Tensor:
    """A test item that the model does not know has an infinite rank."""
    cases = split_leave_one_out(Sequences.from_dataset(dataset)).test
    if not len(cases):
        raise InputError("no user has two events, so there is nothing to test on")
    if not other_data:
        check_training_data(service, dataset)
    index_map = service.build_index_map(get_training_popularity(dataset), "the dataset")
    is_known = index_map[cases.get_last_items()] >= 0
    known_ranks = service.rank_last_items(cases[is_known].remap_items(index_map))
    return torch.full(is_known.shape, math.inf, dtype=torch.float64).masked_scatter(is_known, known_ranks)


def compute_watermark_ranks(service: Service, watermark: Key | Sequence[str]) -> Tensor:
    """The rank of each target of a key, or of a plain list of item ids. One that the model cannot rank is infinite."""
    if isinstance(watermark, Key):
        sequences: list[Sequence[str]] = [probe.sequence for probe in watermark.probes]
    else:
        sequences = get_truncated_sequences(watermark)
    if not sequences:
        raise InputError(f"watermark={watermark!r} needs at least two items")
    return service.rank_last_ids(sequences)


def utility(service: Service, dataset: Dataset, other_data: bool = False) -> Metrics:
    """On the test items. `other_data` allows a dataset that the model was not trained on."""
    return compute_metrics(compute_test_ranks(service, dataset, other_data))


def validity(service: Service, watermark: Key | Sequence[str]) -> Metrics:
    """On the truncations of the watermark sequence."""
    return compute_metrics(compute_watermark_ranks(service, watermark))


def compute_agreement(service: Service, victim: Service, dataset: Dataset) -> Metrics:
    """Agreement@k: the mean fraction of the victim's top k that the model also lists, after each test history."""
    histories = split_leave_one_out(Sequences.from_dataset(dataset)).test.drop_last_items()
    popularity = get_training_popularity(dataset)
    victim_map = victim.build_index_map(popularity, "the dataset")
    service_map = service.build_index_map(popularity, "the dataset")
    victim_histories = histories.remap_items(victim_map)
    service_histories = histories.remap_items(service_map)
    to_victim_indices = F.pad(victim.build_index_map(service.popularity, "the model"), (0, 1), value=-1)
    shared_counts = dict.fromkeys(CUTOFFS, 0)
    for start in range(0, len(histories), HISTORIES_PER_CHUNK):
        chunk = slice(start, start + HISTORIES_PER_CHUNK)
        expected = victim.compute_top_k(victim_histories[chunk], max(CUTOFFS)).cpu()
        actual = to_victim_indices[service.compute_top_k(service_histories[chunk], max(CUTOFFS)).cpu()]
        is_match = (expected[:, :, None] == actual[:, None, :]) & (expected[:, :, None] >= 0)
        for k in CUTOFFS:
            shared_counts[k] += int(is_match[:, :k, :k].count_nonzero())
    return {f"agreement@{k}": count / len(histories) / min(k, len(victim.items)) for k, count in shared_counts.items()}


def count_seen_test_items(dataset: Dataset) -> tuple[int, int]:
    """How many test items are also in their user's history, and how many test items there are."""
    cases = split_leave_one_out(Sequences.from_dataset(dataset)).test
    histories = cases.drop_last_items()
    case_indices = torch.repeat_interleave(histories.lengths.int())
    is_target = histories.flatten() == cases.get_last_items().int()[case_indices]
    return len(case_indices[is_target].unique()), len(cases)


def print_metrics(results: dict[str, Metrics]) -> None:
    label_width = len("validity")
    print(" " * label_width, *(f"{letter}@{k}".rjust(6) for letter in "RN" for k in CUTOFFS))
    for name in "utility", "validity":
        if name in results:
            print(name.ljust(label_width), *(f"{100 * value:6.2f}" for value in results[name].values()))
    if "agreement" in results:
        print(*(f"{name.capitalize()} {100 * value:.2f}" for name, value in results["agreement"].items()), sep=", ")


def main() -> None:
    parser = console.create_parser(__doc__)
    add = parser.add_argument
    add("--model", required=True, help="a checkpoint")
    add("--data", help="a prepared dataset, for utility")
    add("--watermark", metavar="KEY", help="a key, for validity")
    add("--victim", metavar="MODEL", help="a checkpoint, for Agreement@k with it on --data")
    add("--exclude-seen", action="store_true", help="rank only items outside each user's history")
    add("--other-data", action="store_true", help="allow data that the model was not trained on")
    add("--json", action="store_true", help="print fractions as JSON, not percentages as a table")
    console.add_device_argument(parser)
    args = parser.parse_args()
    if not args.data and not args.watermark:
        parser.error("give --data, --watermark or both")
    if args.victim and not args.data:
        parser.error("--victim needs --data")

    service = checkpoints.load(args.model, initialize_device(args.device))
    if args.exclude_seen:
        service = service.with_rule("exclude_seen")
    results = {}
    excluded_count = test_count = 0
    if args.data:
        dataset = Dataset.load(args.data)
        results["utility"] = utility(service, dataset, args.other_data)
        if service.excludes_seen:
            excluded_count, test_count = count_seen_test_items(dataset)
    if args.victim:
        victim = checkpoints.load(args.victim, service.device)
        victim = victim.with_rule("exclude_seen") if args.exclude_seen else victim
        results["agreement"] = compute_agreement(service, victim, dataset)
    if args.watermark:
        key = Key.load_probe_key(args.watermark)
        key.check_catalog(service.popularity, "the model")
        results["validity"] = validity(service, key)

    if args.json:
        print(json.dumps({**results, "exclude_seen": service.excludes_seen, "excluded_test_items": excluded_count}))
        return
    print_metrics(results)
    print("Seen items were excluded." if service.excludes_seen else "Seen items were ranked too, as in the paper.")
    if excluded_count:
        print(f"{excluded_count:,} of {test_count:,} test items were excluded as seen, and count as misses.")


if __name__ == "__main__":
    console.run_main(main)

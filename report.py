"""The paper's tables for one run, in percent. experiments.mk gives each table its models, keys and labels.

make table2
"""

import functools
import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch

import aow
import checkpoints
import evaluate
from aowkit import console, tables
from aowkit.cases import Case, get_run_labels, parse_case, parse_report_arguments
from aowkit.console import InputError
from aowkit.logs.dataset import Dataset
from aowkit.nn.device import initialize_device
from aowkit.nn.serving import Service
from aowkit.tables import Row

TABLE7_LENGTH = 20  # section 4.7.2
TABLE7_KEY_COUNT = 10
SEEDS_PER_RUN = 1000  # for Table 7's keys
MAX_CACHED_MODELS = 10


class Run:
    """One dataset and seed, and the models that a table is made of."""

    def __init__(self, dataset: Dataset, cases: list[Case], seed: int, key_count: int | None, device: torch.device):
        self.dataset = dataset
        self.cases = cases
        self.seed = seed
        self.key_count = key_count
        self._load_checkpoint = functools.lru_cache(MAX_CACHED_MODELS)(
            functools.partial(checkpoints.load, device=device)
        )

    def find_case(self, label: str, value: str) -> Case:
        for case in self.cases:
            if case.labels.get(label) == value:
                return case
        raise InputError(f"this table needs a --case with {label}={value}")

    def load_model(self, case: Case) -> Service:
        return self._load_checkpoint(case.model_path)

    def measure_utility(self, case: Case) -> Row:
        return to_percent(evaluate.utility(self.load_model(case), self.dataset))

    def measure_validity(self, case: Case, key: aow.Key | None = None) -> Row:
        return to_percent(evaluate.validity(self.load_model(case), key or aow.Key.load_probe_key(case.get_key_path())))


def to_percent(metrics: evaluate.Metrics) -> Row:
    """Under the paper's headings: R@10, N@10 and so on."""
    return {name.replace("recall", "R").replace("ndcg", "N"): 100 * value for name, value in metrics.items()}


def prefix_columns(prefix: str, row: Row, *columns: str) -> Row:
    """The given columns of `row`, or all of them, as PREFIX_COLUMN."""
    return {f"{prefix}_{column}": row[column] for column in columns or row}


def build_table1(run: Run) -> Iterator[Row]:
    """Dataset statistics."""
    user_count = len(run.dataset.users)
    item_count = len(run.dataset.items)
    mean_length = len(run.dataset.events) / user_count
    yield {
        "users": user_count,
        "items": item_count,
        "avg_length": mean_length,
        "density": 100 * mean_length / item_count,
    }


def build_table2(run: Run) -> Iterator[Row]:
    """The main results. The control trains exactly as AOW does, without the watermark."""
    # Utility is the slow part, so it is read from Table 4.
    utility = {row["method"]: row["R@10"] for row in tables.read_table(run.find_case("stage", "utility").model_path)}
    yield {
        "validity_R@1": run.measure_validity(run.find_case("stage", "watermarked"))["R@1"],
        "oracle_R@10": utility["Oracle"],
        "GRO_R@10": utility["GRO"],
        "AOW_R@10": utility["AOW"],
        "distilled_validity_R@10": run.measure_validity(run.find_case("stage", "distilled"))["R@10"],
        "finetuned_validity_R@10": run.measure_validity(run.find_case("stage", "fine-tuned"))["R@10"],
        "control_R@10": utility["Control"],
        "oracle_validity_R@100": run.measure_validity(run.find_case("stage", "oracle"))["R@100"],
    }


def build_table3(run: Run) -> Iterator[Row]:
    """Recall@1 of the watermark, by initial item and length."""
    rows: dict[str, Row] = defaultdict(dict)
    for case in run.cases:
        method = case.labels["method"]
        rows[method] |= {"method": method, f"n={case.labels['n']}": run.measure_validity(case)["R@1"]}
    yield from rows.values()


def build_table4(run: Run) -> Iterator[Row]:
    """Utility."""
    for case in run.cases:
        yield case.labels | run.measure_utility(case)


def build_attack_table(run: Run) -> Iterator[Row]:
    """Tables 5 and 6: validity and utility after distillation or fine-tuning."""
    for case in run.cases:
        utility = prefix_columns("utility", run.measure_utility(case), "R@10", "N@10")
        yield case.labels | run.measure_validity(case) | utility


def build_table7(run: Run) -> Iterator[Row]:
    """Section 4.7.2: watermarks from each oracle's bottom and top M, tested on the other oracles."""
    m = min(aow.BOTTOM_M, aow.get_max_bottom_m(len(run.dataset.items), TABLE7_LENGTH))
    seeds = itertools.count(SEEDS_PER_RUN * run.seed)
    recalls: dict[str, list[float]] = defaultdict(list)
    for case in run.cases:
        oracle = run.load_model(case)
        other_cases = [other for other in run.cases if other is not case]
        for seed in itertools.islice(seeds, run.key_count or TABLE7_KEY_COUNT):
            for column, top_m in (f"bottom-{m}", None), (f"top-{m}", m):
                key = aow.generate(
                    oracle.rank, oracle.popularity, length=TABLE7_LENGTH, bottom_m=m, top_m=top_m, seed=seed
                )
                recalls[column] += [run.measure_validity(other, key)["R@100"] for other in other_cases]
    yield {"metric": "R@100"} | {column: statistics.fmean(values) for column, values in recalls.items()}


def build_figure2(run: Run) -> Iterator[Row]:
    """Validity against utility after fine-tuning."""
    for case in run.cases:
        utility = prefix_columns("utility", run.measure_utility(case), "N@10")
        yield case.labels | utility | prefix_columns("validity", run.measure_validity(case), "N@10")


def build_figure3(run: Run) -> Iterator[Row]:
    """The watermark-to-data ratio."""
    for case in run.cases:
        validity = prefix_columns("validity", run.measure_validity(case), "R@1")
        yield case.labels | validity | prefix_columns("utility", run.measure_utility(case), "N@10")


def build_figure4(run: Run) -> Iterator[Row]:
    """The range of bottom-M. M is the key's own, which a small catalog may have lowered."""
    for case in run.cases:
        m = len(aow.Key.load_probe_key(case.get_key_path()).probes[0].candidates)
        validity = prefix_columns("validity", run.measure_validity(case), "R@1")
        yield {"M": m} | validity | prefix_columns("utility", run.measure_utility(case))


REPORTS = {
    "table1": build_table1,
    "table2": build_table2,
    "table3": build_table3,
    "table4": build_table4,
    "table5": build_attack_table,
    "table6": build_attack_table,
    "table7": build_table7,
    "figure2": build_figure2,
    "figure3": build_figure3,
    "figure4": build_figure4,
}


def write_report(description: str | None, reports: Mapping[str, Callable[[Run], Iterator[Row]]]) -> None:
    args = parse_report_arguments(description, list(reports))
    dataset = Dataset.load(Path(args.data))
    run = Run(dataset, list(map(parse_case, args.case)), args.seed, args.keys, initialize_device(args.device))
    labels = get_run_labels(args, dataset.name)
    tables.write_table(args.out, [labels | row for row in reports[args.report](run)])


def main() -> None:
    write_report(__doc__, REPORTS)


if __name__ == "__main__":
    console.run_main(main)

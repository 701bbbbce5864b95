"""Statistics over a table's rows: means over seeds, each scheme's cost, and the comparison with the paper."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

from aowkit.rows import CASE_COLUMNS, RUN_COLUMNS, Row, get_columns

Z_95 = 1.96  # standard errors in a 95% confidence interval
PAPER_DATASET_BY_VARIANT = {"steam-sasrec": "steam"}  # SASRec's published Steam lacks the paper's repeated rows


class RelativeChange(NamedTuple):
    """In percent of the control's recall, with a 95% confidence interval."""

    mean: float
    low: float
    high: float


def group_by_case(rows: Sequence[Row]) -> list[tuple[Row, list[Row]]]:
    """The labels of each group, and its rows, which differ only in their seed."""
    groups = defaultdict(list)
    for row in rows:
        groups[tuple((column, row[column]) for column in (*RUN_COLUMNS, *CASE_COLUMNS) if column in row)].append(row)
    return [(dict(labels) | {"seeds": len({row["seed"] for row in group})}, group) for labels, group in groups.items()]


def summarize_column(column: str, cells: list[str]) -> Row:
    """A measure's mean and standard deviation. For p-values the largest, and for verdicts a count."""
    if column.startswith("p@"):
        return {column: max(cells, key=Decimal)}
    if column.startswith("verdict"):
        return {column.replace("verdict", "detected"): f"{cells.count('watermarked')} of {len(cells)}"}
    values = list(map(float, cells))
    mean = statistics.fmean(values)
    return {column: mean, f"{column}_sd": statistics.stdev(values) if len(values) > 1 and math.isfinite(mean) else ""}


def average_over_seeds(rows: Sequence[Row]) -> list[Row]:
    summaries = []
    for labels, group in group_by_case(rows):
        summary = dict(labels)
        for column in get_columns(group):
            if column not in ("seed", *labels) and all(row[column] for row in group):
                summary |= summarize_column(column, [row[column] for row in group])
        summaries.append(summary)
    return summaries


def compute_relative_change(control_hits: Sequence[float], watermarked_hits: Sequence[float]) -> RelativeChange:
    """From each user's hits with the two models. Users are the independent units."""
    if not any(control_hits) or len(control_hits) < 2:
        return RelativeChange(math.nan, -math.inf, math.inf)
    ratio = sum(watermarked_hits) / sum(control_hits)
    residuals = [new - ratio * old for old, new in zip(control_hits, watermarked_hits, strict=True)]
    margin = Z_95 * statistics.stdev(residuals) * math.sqrt(len(control_hits)) / sum(control_hits)
    return RelativeChange(*(100 * (value - 1) for value in (ratio, ratio - margin, ratio + margin)))


def average_hits(rows: list[Row], column: str) -> list[float]:
    """Each cell of `column` has a digit for each user."""
    return [digits.count("1") / len(rows) for digits in zip(*(row[column] for row in rows), strict=True)]


def pool_costs(rows: Sequence[Row]) -> list[Row]:
    """From the rows of `robustness.py cost`: each scheme's change in Recall@10, over all seeds."""
    costs = []
    for labels, group in group_by_case(rows):
        control_hits = average_hits(group, "control_hits")
        watermarked_hits = average_hits(group, "marked_hits")
        change = compute_relative_change(control_hits, watermarked_hits)
        cost = labels | {
            "control_R@10": 100 * statistics.fmean(control_hits),
            "marked_R@10": 100 * statistics.fmean(watermarked_hits),
            "relative_change": change.mean,
            "change_low": change.low,
            "change_high": change.high,
        }
        for column in "control_exposure", "marked_exposure":
            if group[0].get(column):
                cost[column] = statistics.fmean(float(row[column]) for row in group)
        costs.append(cost)
    return costs


def matches_paper_row(mean: Row, labels: Row) -> bool:
    dataset = PAPER_DATASET_BY_VARIANT.get(mean["dataset"], mean["dataset"])
    return labels.items() <= (mean | {"dataset": dataset}).items()


def compare_with_paper(table_name: str, rows: Sequence[Row], paper_rows: Sequence[Row]) -> list[Row]:
    """Each figure of the paper's table, with ours if we have it."""
    means = average_over_seeds(rows)
    run_columns = [column for column in ("seeds", *RUN_COLUMNS[1:]) if column in get_columns(means)]
    comparisons = []
    for paper_row in paper_rows:
        labels = {column: value for column, value in paper_row.items() if column in ("dataset", *CASE_COLUMNS)}
        matches = [mean for mean in means if matches_paper_row(mean, labels)] or [{}]
        case = " ".join(f"{column}={value}" for column, value in labels.items() if column != "dataset")
        for mean in matches:
            for measure in (column for column in paper_row if column not in labels):
                dataset = mean.get("dataset", labels["dataset"])
                comparison = {"table": table_name, "dataset": dataset, "case": case, "measure": measure}
                comparison |= {
                    "paper": paper_row[measure],
                    "ours": mean.get(measure, ""),
                    "sd": mean.get(f"{measure}_sd", ""),
                }
                comparisons.append(comparison | {column: mean.get(column, "") for column in run_columns})
    return comparisons

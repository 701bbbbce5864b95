"""A result table's rows, and the columns that label them."""

from collections.abc import Mapping, Sequence
from typing import Any

FLAG_COLUMNS = ("prepare_flags", "train_flags", "attack_flags")  # each is present only if make was given those flags
RUN_COLUMNS = ("dataset", "model", "profile", "seen_items", *FLAG_COLUMNS)
CASE_COLUMNS = ("attack", "scheme", "data_size", "method", "n", "metric", "victim", "budget", "WDR", "M")

Row = dict[str, Any]


def get_columns(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(column for row in rows for column in row))


def format_cells(row: Mapping[str, object]) -> dict[str, str]:
    return {column: f"{value:.2f}" if isinstance(value, float) else str(value) for column, value in row.items()}

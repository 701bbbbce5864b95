"""Rows for watermark users, which look like the log's but hold nobody's data."""

import random
import re
from collections import Counter
from collections.abc import Iterator

from aowkit.console import InputError
from aowkit.logs import times
from aowkit.logs.columns import Layout, normalize_name
from aowkit.logs.injected_users import MIN_SECONDS_BETWEEN_ROWS, MIN_SHARING_USERS, LogSummary, generate_similar_value
from aowkit.logs.sequence_file import MAX_LOG_COLUMNS

FEEDBACK_NAME = re.compile(r"rating|weight|score|overall|stars|label|click|^(is)?(like|convert|purchase|reward|played)")
CLICK_VALUES = {"click", "clicked"}
POSITIVE_VALUES = CLICK_VALUES | {"true", "yes"}


def parse_feedback(cell: str) -> float:
    if re.fullmatch(r"\s*\d+([.,]\d*)?\s*", cell):
        return float(cell.replace(",", "."))
    return 1 if cell.strip().lower() in POSITIVE_VALUES else 0


class RowGenerator:
    """Fills the columns beside user, item and time. It copies a value only if several real users share it."""

    def __init__(self, summary: LogSummary, layout: Layout, fixed_values: dict[int, str], generator: random.Random):
        self.summary = summary
        self.layout = layout
        self.generator = generator
        self.fixed_values = dict(fixed_values)
        self.time_columns = list(layout.time_columns)
        self.common_values: dict[int, str] = {}
        self.unique_columns: set[int] = set()
        known_columns = {layout.user_column, layout.item_column, *layout.time_columns, *fixed_values}
        self.other_columns = sorted(set(range(layout.table.column_count)) - known_columns)
        for column in self.other_columns:
            self._classify_column(column)

    def _classify_column(self, column: int) -> None:
        table = self.layout.table
        users = [cells[self.layout.user_column] for _, cells in self.summary.sample]
        values = [cells[column] for _, cells in self.summary.sample]
        user_counts = Counter(value for value, _ in dict.fromkeys(zip(values, users, strict=True)))
        best_value = max(user_counts, key=parse_feedback)
        most_common_value, most_common_count = user_counts.most_common(1)[0]
        if table.header:
            is_feedback = bool(FEEDBACK_NAME.search(normalize_name(table.header[column])))
        else:
            is_feedback = table.column_count <= MAX_LOG_COLUMNS
        follows_time = times.is_majority(times.looks_like_time, values) and values == sorted(values)  # as a date does

        if (is_feedback and parse_feedback(best_value)) or best_value.strip().lower() in CLICK_VALUES:
            self.fixed_values[column] = best_value
        elif self.layout.time_columns and follows_time and user_counts.total() > len(set(users)):
            self.time_columns.append(column)
        elif most_common_count >= MIN_SHARING_USERS:
            self.common_values[column] = most_common_value
        elif len(user_counts) == len(values):
            self.unique_columns.add(column)

    def _generate_values(self, columns: list[int] | set[int]) -> dict[int, str]:
        _, template_row = self.summary.sample[0]
        return {column: generate_similar_value(template_row[column], self.generator) for column in columns}

    def generate_rows(self, user: str, history: list[str]) -> Iterator[list[str]]:
        spaced_sample = self.summary.spaced_sample
        if self.time_columns and len(spaced_sample) < len(history):
            raise InputError(
                f"a watermark user needs {len(history)} times {MIN_SECONDS_BETWEEN_ROWS} s apart, "
                f"and the log has {len(spaced_sample)}"
            )
        first_index = self.generator.randint(0, max(0, len(spaced_sample) - len(history)))
        user_values = self._generate_values(self.other_columns) | self.common_values
        for index, item in enumerate(history, first_index):
            real_rows = list(self.summary.rows_by_item[item].values())
            cells = user_values | self._generate_values(self.unique_columns)
            for column in self.other_columns:  # the item's own attributes, such as its title
                if len(real_rows) == MIN_SHARING_USERS and len({row[column] for row in real_rows}) == 1:
                    cells[column] = real_rows[0][column]
            cells |= {column: spaced_sample[index][1][column] for column in self.time_columns}
            cells |= self.fixed_values
            cells[self.layout.user_column] = user
            cells[self.layout.item_column] = real_rows[0][self.layout.item_column]
            yield [cells[column] for column in range(self.layout.table.column_count)]

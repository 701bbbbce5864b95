"""A Parquet file, or a directory of parts, as a table. It needs the optional pyarrow."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset

from aowkit import console
from aowkit.console import InputError
from aowkit.items import get_id_sort_key
from aowkit.logs.records import Record, open_record_table
from aowkit.logs.table import Table
from aowkit.logs.text_file import check_uncompressed_size

ROWS_PER_BATCH = 2**10
MAX_EXACT_INTEGERS = {"halffloat": 2**11, "float": 2**24, "double": 2**53}


def is_list_type(data_type: pa.DataType) -> bool:
    return hasattr(data_type, "value_field")


def to_microsecond_type(data_type: pa.DataType) -> pa.DataType:
    """The same type without nanoseconds, which Python's own times cannot hold."""
    if pa.types.is_timestamp(data_type):
        return pa.timestamp("us")  # in UTC, if it had a time zone
    if pa.types.is_duration(data_type):
        return pa.duration("us")
    if pa.types.is_time64(data_type):
        return pa.time64("us")
    if pa.types.is_struct(data_type):
        return pa.struct([field.with_type(to_microsecond_type(field.type)) for field in data_type])
    return pa.large_list(to_microsecond_type(data_type.value_type)) if is_list_type(data_type) else data_type


def check_ids_are_exact(array: pa.Array, dotted_name: str) -> None:
    """Refuse floats that are too large to be exact ids."""
    if is_list_type(array.type):
        check_ids_are_exact(array.flatten(), dotted_name)
    elif hasattr(array, "field") and dotted_name:
        is_field_name = array.type.get_field_index(dotted_name) >= 0
        field, _, remaining_name = (dotted_name, "", "") if is_field_name else dotted_name.partition(".")
        check_ids_are_exact(array.field(field), remaining_name)
    elif (limit := MAX_EXACT_INTEGERS.get(str(array.type))) and pc.any(
        pc.greater_equal(pc.abs(array), float(limit))
    ).as_py():
        raise InputError("the log's ids are floats too large to be exact, which merges ids; export them as text")


def iter_batches(path: Path, names: list[str]) -> Iterator[pa.StructArray]:
    """With the columns that hold the dotted `names`, or all of them."""
    dataset = pyarrow.dataset.dataset(path, format="parquet", partitioning="hive")
    parts = sorted(dataset.get_fragments(), key=lambda part: get_id_sort_key(part.path))
    compressed_size = sum(Path(part.path).stat().st_size for part in parts)
    row_groups = [group for part in parts for group in part.row_groups]
    check_uncompressed_size(path, compressed_size, sum(group.total_byte_size + group.num_rows for group in row_groups))
    top_level_names = {*names, *(name.partition(".")[0] for name in names)}
    columns = [name for name in dataset.schema.names if name in top_level_names or not names]
    row_count = sum(group.num_rows for group in row_groups)
    bytes_read = 0
    with console.create_progress_bar(f"reading {path.name}", row_count, "row") as progress_bar:
        for part in parts:
            for batch in part.to_batches(dataset.schema, columns, batch_size=ROWS_PER_BATCH, batch_readahead=1):
                bytes_read += batch.nbytes
                check_uncompressed_size(path, compressed_size, bytes_read)
                yield batch.to_struct_array()
                progress_bar.update(len(batch))


def iter_records(path: Path, names: list[str]) -> Iterator[Record]:
    try:
        for batch in iter_batches(path, names):
            for name in names[:2]:  # the user and the item
                check_ids_are_exact(batch, name)
            yield from batch.cast(to_microsecond_type(batch.type), safe=False).to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a complete Parquet file, or a directory of them: {error}") from None


def open_parquet_table(path: Path) -> Table:
    return open_record_table(path, "Parquet", lambda names: enumerate(iter_records(path, names), 1))

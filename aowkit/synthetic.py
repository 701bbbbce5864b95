"""Generated data with long-tailed popularity and sequential structure, for offline runs and benchmarks.

python -m aowkit.synthetic --users 138493 --items 18345 --mean-length 144.4 --out large.csv
"""

import numpy as np

from aowkit import console, files
from aowkit.logs.dataset import Dataset

GENRE_SIZE = 30
SEQUELS_PER_ITEM = 3
SEQUEL_PROBABILITY = 0.4
GENRE_PROBABILITY = 0.35
ZIPF_OFFSET = 10.0  # an item's weight is 1 / (ZIPF_OFFSET + its rank)
BASE_LENGTH = 4  # every history is longer
MIN_START_TIME = 10**9  # Unix seconds
MAX_START_TIME = 15 * 10**8
SECONDS_BETWEEN_EVENTS = 3600
ROWS_PER_CHUNK = 2**18


def generate_dataset(user_count: int = 1500, item_count: int = 1200, mean_length: float = 16, seed: int = 0) -> Dataset:
    """Users mostly take a sequel of their last item or stay in its genre, and sometimes choose by popularity alone."""
    generator = np.random.default_rng(seed)
    weights = generator.permutation(1 / (np.arange(item_count) + ZIPF_OFFSET))
    cumulative_weights = np.concatenate([[0], weights.cumsum()])

    def sample_in_range(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        points = generator.uniform(cumulative_weights[starts], cumulative_weights[ends])
        return np.minimum(cumulative_weights.searchsorted(points, "right") - 1, ends - 1)

    def sample_in_genre(items: np.ndarray) -> np.ndarray:
        genre_starts = items // GENRE_SIZE * GENRE_SIZE
        return sample_in_range(genre_starts, np.minimum(genre_starts + GENRE_SIZE, item_count))

    sequels = sample_in_genre(np.arange(item_count).repeat(SEQUELS_PER_ITEM)).reshape(item_count, SEQUELS_PER_ITEM)
    lengths = BASE_LENGTH + generator.geometric(1 / max(1, mean_length - BASE_LENGTH), user_count)
    offsets = lengths.cumsum() - lengths
    events = np.empty(lengths.sum(), np.int32)
    events[offsets] = np.resize(generator.permutation(item_count), user_count)  # uniform first items cover the tail
    active_users = np.arange(user_count)
    for position in range(1, lengths.max()):
        active_users = active_users[lengths[active_users] > position]
        last_items = events[offsets[active_users] + position - 1]
        draws = generator.random(len(active_users))
        sequel_items = sequels[last_items, generator.integers(SEQUELS_PER_ITEM, size=len(active_users))]
        popular_items = sample_in_range(np.zeros_like(last_items), np.full_like(last_items, item_count))
        conditions = [draws < SEQUEL_PROBABILITY, draws < SEQUEL_PROBABILITY + GENRE_PROBABILITY]
        next_items = np.select(conditions, [sequel_items, sample_in_genre(last_items)], popular_items)
        events[offsets[active_users] + position] = next_items
    users = [str(index + 1) for index in range(user_count)]
    items = [str(index + 1) for index in range(item_count)]
    return Dataset.from_events("synthetic", users, items, events, lengths)


def write_log(dataset: Dataset, path: str) -> None:
    user_indices = np.arange(len(dataset.users)).repeat(dataset.lengths)
    positions = np.arange(len(user_indices)) - (dataset.lengths.cumsum() - dataset.lengths)[user_indices]
    start_times = np.random.default_rng(0).integers(MIN_START_TIME, MAX_START_TIME, len(dataset.users))
    timestamps = start_times[user_indices] + SECONDS_BETWEEN_EVENTS * positions
    with (
        files.open_atomic(path) as file,
        console.create_progress_bar("writing", len(timestamps), "row") as progress_bar,
    ):
        file.write(b"user_id,item_id,rating,timestamp\n")
        for rows in np.array_split(timestamps.argsort(), len(timestamps) // ROWS_PER_CHUNK + 1):
            events = zip(
                user_indices[rows].tolist(), dataset.events[rows].tolist(), timestamps[rows].tolist(), strict=True
            )
            lines = (f"{dataset.users[user]},{dataset.items[item]},4.0,{time}\n" for user, item, time in events)
            file.write("".join(lines).encode())
            progress_bar.update(len(rows))


def main() -> None:
    parser = console.create_parser(__doc__)
    parser.add_argument("--users", type=console.parse_positive_int, required=True)
    parser.add_argument("--items", type=console.parse_positive_int, required=True)
    parser.add_argument("--mean-length", type=console.create_number_parser(float, BASE_LENGTH + 1), required=True)
    parser.add_argument("--out", required=True, help="the interaction log to write, in time order")
    args = parser.parse_args()
    write_log(generate_dataset(args.users, args.items, args.mean_length), args.out)


if __name__ == "__main__":
    console.run_main(main)

"""Put grain into LightFM, which serves stored user vectors; measure its cost, and check the marked and unmarked models.

examples/run.sh lightfm ml-100k.txt
"""

import argparse
from pathlib import Path

import numpy as np
from lightfm import LightFM
from scipy.sparse import coo_matrix

import aow

FACTORS = 32
EPOCHS = 30
KEY_COUNT = 3
HELD_OUT_FRACTION = 0.2  # of the events, at random


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sequences", type=Path, help="a line per user, as `data.py show` prints")
    histories = [line.split()[1:] for line in parser.parse_args().sequences.read_text().splitlines()]
    items = sorted({item for history in histories for item in history})
    index = {item: row for row, item in enumerate(items)}
    events = np.zeros((len(histories), len(items)), bool)
    for user, history in enumerate(histories):
        events[user, [index[item] for item in history]] = True
    test = events & (np.random.default_rng(0).random(events.shape) < HELD_OUT_FRACTION)
    training = events & ~test

    model = LightFM(FACTORS, loss="warp", random_state=0).fit(coo_matrix(training, dtype=np.float32), epochs=EPOCHS)
    bias, item_embedding, users = model.item_biases, model.item_embeddings, model.user_embeddings

    # A history has no stored vector, so map the mean of its items' vectors to where the stored ones lie.
    means = training @ item_embedding / np.maximum(training.sum(1, keepdims=True), 1)
    to_users = np.linalg.lstsq(means, users, rcond=None)[0]

    def compute_states(rows: list[list[str]], item_embedding: np.ndarray = item_embedding) -> np.ndarray:
        return np.array([item_embedding[[index[item] for item in row]].mean(0) for row in rows]) @ to_users

    def compute_recall(item_embedding: np.ndarray) -> float:
        best = np.argsort(np.where(training, np.inf, -(users @ item_embedding.T + bias)))[:, :10]
        return float(100 * np.take_along_axis(test, best, 1).sum() / test.sum())

    print(f"unmarked: Recall@10 {compute_recall(item_embedding):.2f}")
    for seed in range(KEY_COUNT):  # seeded so that the example repeats; for real use, leave the seed out
        counts, length = training.sum(0), training.sum(1).mean()
        key, marked = aow.mark(
            items, counts, item_embedding, compute_states, bias, served=users, mean_length=length, seed=seed
        )
        print(f"key {seed}: Recall@10 {compute_recall(marked):.2f}, with {key.top10_change:.1%} of a top 10 replaced")
        for name, suspect in {"marked": marked, "unmarked": item_embedding}.items():

            def recommend(history: list[str], suspect: np.ndarray = suspect) -> list[str]:
                scores = suspect @ compute_states([history], suspect)[0] + bias
                scores[[index[item] for item in history]] = -np.inf  # as in `compute_recall`, seen items are not served
                return [items[row] for row in np.argsort(-scores)[:10]]

            evidence = aow.verify(key, recommend, top_k=10)
            outcome = f"{evidence.verdict}, p = {evidence.p_value:.1e} from {evidence.probes} top-10 lists"
            print(f"  the {name} model: {outcome}")


if __name__ == "__main__":
    main()

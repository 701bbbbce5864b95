"""Put grain into implicit's ALS, measure its cost in implicit's own metric, and check the marked and unmarked models.

examples/run.sh implicit ml-1m.txt
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from implicit.cpu.als import AlternatingLeastSquares
from implicit.evaluation import ndcg_at_k, train_test_split
from scipy.sparse import csr_matrix

import aow

FACTORS = 64
REGULARIZATION = 30
KEY_COUNT = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sequences", type=Path, help="a line per user, as `data.py show` prints")
    histories = [line.split()[1:] for line in parser.parse_args().sequences.read_text().splitlines()]
    items = sorted({item for history in histories for item in history})
    index = {item: row for row, item in enumerate(items)}

    def build_matrix(rows: list[list[str]]) -> Any:
        cells = {(row, index[item]) for row, history in enumerate(rows) for item in history}
        return csr_matrix((np.ones(len(cells), np.float32), tuple(zip(*cells, strict=True))), (len(rows), len(items)))

    def compute_states(rows: list[list[str]]) -> Any:
        return model.recalculate_user(np.arange(len(rows)), build_matrix(rows))

    def copy_with_embedding(item_embedding: np.ndarray) -> Any:
        copy = AlternatingLeastSquares(FACTORS, REGULARIZATION)
        copy.user_factors, copy.item_factors = model.user_factors, item_embedding
        return copy

    training, test = train_test_split(build_matrix(histories), random_state=0)
    model = AlternatingLeastSquares(FACTORS, REGULARIZATION, random_state=0)
    model.fit(training, show_progress=False)
    print(f"unmarked: NDCG@10 {100 * ndcg_at_k(model, training, test, 10, show_progress=False):.2f}")

    for seed in range(KEY_COUNT):  # seeded so that the example repeats; for real use, leave the seed out
        counts, users, length = training.getnnz(0), model.user_factors, training.getnnz(1).mean()
        key, item_embedding = aow.mark(
            items, counts, model.item_factors, compute_states, served=users, mean_length=length, seed=seed
        )
        marked = copy_with_embedding(item_embedding)
        print(f"key {seed}: NDCG@10 {100 * ndcg_at_k(marked, training, test, 10, show_progress=False):.2f}")
        for name, suspect in {"marked": marked, "unmarked": model}.items():

            def recommend(history: list[str], suspect: Any = suspect) -> list[str]:
                best, _ = suspect.recommend(0, build_matrix([history]), 10, recalculate_user=True)
                return [items[item] for item in best]

            evidence = aow.verify(key, recommend, top_k=10, max_queries=4000)
            outcome = f"{evidence.verdict}, p = {evidence.p_value:.1e} from {evidence.probes} top-10 lists"
            print(f"  the {name} model: {outcome}")


if __name__ == "__main__":
    main()

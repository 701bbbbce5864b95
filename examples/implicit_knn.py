"""Train implicit's item-kNN, which knows nothing of watermarks, on a sequence file, and check it for a spread key.

examples/run.sh knn ml-100k.txt
"""

import argparse
from pathlib import Path

import numpy as np
from implicit.nearest_neighbours import CosineRecommender
from scipy.sparse import csr_matrix

import aow

NEIGHBOR_COUNT = 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sequences", type=Path, help="a line per user, as `data.py show` prints")
    parser.add_argument("--key", required=True)
    args = parser.parse_args()
    histories = [line.split()[1:] for line in args.sequences.read_text().splitlines()]
    items = sorted({item for history in histories for item in history})
    index = {item: row for row, item in enumerate(items)}
    cells = {(user, index[item]) for user, history in enumerate(histories) for item in history}
    model = CosineRecommender(NEIGHBOR_COUNT)
    model.fit(csr_matrix((np.ones(len(cells)), tuple(zip(*cells, strict=True)))), show_progress=False)

    def recommend_similar_items(history: list[str]) -> list[str]:
        similar, _ = model.similar_items(index[history[-1]], NEIGHBOR_COUNT)
        return [items[item] for item in similar]

    evidence = aow.verify(aow.Key.load(args.key), recommend_similar_items)
    print(f"{args.sequences.name}: {evidence.verdict}, p = {evidence.p_value:.1e}")


if __name__ == "__main__":
    main()

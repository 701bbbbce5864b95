"""Train RecTools' SASRec, which knows nothing of watermarks, on a log like ML-100K's u.data, and answer queries.

examples/rectools.sh runs this in RecTools' own environment.
"""

import argparse
import json
import logging
import warnings
from pathlib import Path

import pandas as pd
from pytorch_lightning import Trainer, seed_everything
from rectools.dataset import Dataset
from rectools.models import SASRecModel


def recommend_top_k(model: SASRecModel, events: pd.DataFrame, k: int) -> dict[str, list[str]]:
    dataset = Dataset.construct(events.assign(weight=1))
    users = events.user_id.unique()
    ranked = model.recommend(users, dataset, k, filter_viewed=True, on_unsupported_targets="ignore")
    return dict(ranked.groupby("user_id").item_id.agg(list))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("--queries", type=Path, required=True)
    parser.add_argument("--lists", type=Path, required=True)
    parser.add_argument("--ignore-users", type=Path, required=True, help="ids to leave out of Recall@10")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--epochs", type=int, default=40)
    args = parser.parse_args()

    warnings.simplefilter("ignore")  # Lightning is talkative
    logging.disable(logging.INFO)
    names = ["user_id", "item_id", "weight", "datetime"]
    log = pd.read_csv(args.log, sep="\t", names=names, dtype={"user_id": str, "item_id": str})
    log = log.assign(datetime=pd.to_datetime(log.datetime, unit="s")).sort_values("datetime", kind="stable")
    from_end = log.groupby("user_id").cumcount(ascending=False)
    seed_everything(args.seed, verbose=False)
    trainer = Trainer(
        max_epochs=args.epochs,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    model = SASRecModel(n_factors=64, n_heads=2, session_max_len=50, lr=5e-3, get_trainer_func=lambda: trainer)
    model.fit(Dataset.construct(log[from_end >= 2]))

    queries = [json.loads(line) for line in args.queries.read_text().splitlines()]
    query_events = [
        (f"query {n}", item, pd.Timestamp(day, unit="D"))
        for n, query in enumerate(queries)
        for day, item in enumerate(query["history"])
    ]
    responses = recommend_top_k(model, pd.DataFrame(query_events, columns=["user_id", "item_id", "datetime"]), 100)
    args.lists.write_text(
        "".join(json.dumps(query | {"items": responses.get(f"query {n}")}) + "\n" for n, query in enumerate(queries))
    )

    real = ~log.user_id.isin(args.ignore_users.read_text().split())
    best, test = recommend_top_k(model, log[real & (from_end >= 1)], 10), log[real & (from_end == 0)]
    hits = sum(item in best.get(user, []) for user, item in zip(test.user_id, test.item_id, strict=True))
    print(f"{args.log.name}, seed {args.seed}: Recall@10 {100 * hits / len(test):.2f}")


if __name__ == "__main__":
    main()

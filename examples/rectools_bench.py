"""RecTools' side of bench.py, run in its own environment: its throughput, or its time to its best recall."""

import argparse
import json
import time
from pathlib import Path

import pandas as pd
from pytorch_lightning import Callback, Trainer, seed_everything
from rectools.dataset import Dataset
from rectools.models import BERT4RecModel, SASRecModel

SIZE = {"n_blocks": 2, "n_heads": 2, "n_factors": 64, "dropout_rate": 0.1}
QUIET = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False, "enable_progress_bar": False}
THROUGHPUT_MAX_LEN = 200  # the paper's
THROUGHPUT_TIMEOUT = 40  # seconds of the epoch that are timed
RECALL_MAX_LEN = 32  # our default
LEARNING_RATE = 5e-3  # five times RecTools' default, which favors it
EARLY_STOPPING_FRACTION = 0.5  # it stops after this fraction more of time without a gain
RECALL_TIMEOUT = 300  # seconds


class EpochTimer(Callback):
    """Times the epoch alone. One cut short is scaled up, since RecTools pads every batch to the same shape."""

    def on_train_epoch_start(self, *_: object) -> None:
        self.start_time = time.perf_counter()

    def on_train_epoch_end(self, trainer: Trainer, *_: object) -> None:
        self.seconds = (time.perf_counter() - self.start_time) * trainer.num_training_batches / trainer.global_step


def measure_throughput(model: str, histories: list[list[str]], dataset: Dataset) -> dict[str, float]:
    limit = {"seconds": THROUGHPUT_TIMEOUT}
    trainer = Trainer(max_epochs=1, max_time=limit, accelerator="cpu", callbacks=[EpochTimer()], **QUIET)
    model_class, model_options = (BERT4RecModel, {"mask_prob": 0.25}) if model == "bert4rec" else (SASRecModel, {})
    fitted = model_class(
        **SIZE, **model_options, session_max_len=THROUGHPUT_MAX_LEN, get_trainer_func=lambda: trainer
    ).fit(dataset)
    timer = fitted.fit_trainer.callbacks[0]  # RecTools trains with a copy of the trainer

    start_time = time.perf_counter()
    fitted.recommend(dataset.user_id_map.external_ids, dataset, 10, filter_viewed=False)
    tokens = sum(min(len(history), THROUGHPUT_MAX_LEN) for history in histories)
    return {"epoch": timer.seconds, "tokens": tokens, "recommend": time.perf_counter() - start_time}


def measure_time_to_recall(targets: dict[int, str], dataset: Dataset) -> dict[str, float]:
    """Validation after each epoch is not timed."""
    trainer = Trainer(accelerator="cpu", **QUIET)
    model = SASRecModel(**SIZE, session_max_len=RECALL_MAX_LEN, lr=LEARNING_RATE, get_trainer_func=lambda: trainer)
    best, seconds, epochs = {"recall": 0.0, "seconds": 0.0}, 0.0, 0
    while seconds < RECALL_TIMEOUT and (epochs < 10 or seconds < (1 + EARLY_STOPPING_FRACTION) * best["seconds"]):
        start_time = time.perf_counter()
        model.fit_partial(dataset, min_epochs=1, max_epochs=1)
        seconds, epochs = seconds + time.perf_counter() - start_time, epochs + 1
        lists = model.recommend(list(targets), dataset, 10, filter_viewed=True, on_unsupported_targets="ignore")
        recall = (lists.item_id == lists.user_id.map(targets)).sum() / len(targets)
        if recall > best["recall"]:
            best = {"recall": float(recall), "seconds": seconds}
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sequences", type=Path)
    parser.add_argument("model", choices=["bert4rec", "sasrec"])
    parser.add_argument("measure", choices=["throughput", "time-to-recall"])
    args = parser.parse_args()

    seed_everything(0, verbose=False)
    users = [items for line in args.sequences.read_text().splitlines() if len(items := line.split()[1:]) > 2]
    histories, targets = [items[:-2] for items in users], {user: items[-2] for user, items in enumerate(users)}
    rows = [(user, item, 1, step) for user, history in enumerate(histories) for step, item in enumerate(history)]
    events = pd.DataFrame(rows, columns=["user_id", "item_id", "weight", "datetime"])
    dataset = Dataset.construct(events.assign(datetime=pd.to_datetime(events.datetime, unit="s")))
    print(
        json.dumps(
            measure_throughput(args.model, histories, dataset)
            if args.measure == "throughput"
            else measure_time_to_recall(targets, dataset)
        )
    )


if __name__ == "__main__":
    main()

"""Mark a RecBole SASRec checkpoint in two ways: with grain, and by one epoch on an injected log.

examples/run.sh recbole ml-100k.txt
"""

import argparse
import copy
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.model.sequential_recommender import SASRec
from recbole.trainer import Trainer
from recbole.utils import init_seed

import aow

MAX_LEN = 20
KEY_COUNT = 3
BATCH_SIZE = 1024
SETTINGS: dict[str, Any] = {"MAX_ITEM_LIST_LENGTH": MAX_LEN, "train_neg_sample_args": None, "learning_rate": 3e-3}
SETTINGS |= {"hidden_dropout_prob": 0.2, "attn_dropout_prob": 0.0, "train_batch_size": 512, "eval_batch_size": 1024}
SETTINGS |= {"load_col": {"inter": ["user_id", "item_id", "timestamp"]}, "metrics": ["Recall", "NDCG"]}
SETTINGS |= {"valid_metric": "NDCG@10", "data_path": ".", "use_gpu": False}


def load_data(name: str, sequences: Path, epochs: int) -> tuple[Any, Any, Any]:
    """RecBole's configuration, dataset and loaders for a sequence file."""
    users = [line.split() for line in sequences.read_text().splitlines()]
    rows = [f"{user}\t{item}\t{step}\n" for user, *history in users for step, item in enumerate(history)]
    Path(name).mkdir(exist_ok=True)
    Path(name, f"{name}.inter").write_text("user_id:token\titem_id:token\ttimestamp:float\n" + "".join(rows))
    config = Config("SASRec", name, config_dict=SETTINGS | {"epochs": epochs})
    init_seed(0, reproducibility=True)
    dataset = create_dataset(config)
    return config, dataset, data_preparation(config, dataset)


class RecBoleService:
    """A RecBole model by item ids. Its row 0 is padding."""

    def __init__(self, model: Any, dataset: Any) -> None:
        self.model, self.rows = model.eval(), dataset.field2token_id["item_id"]
        self.items = dataset.field2id_token["item_id"][1:].tolist()
        self.item_embedding = model.item_embedding.weight.detach()[1:]

    @torch.no_grad()
    def compute_states(self, histories: list[list[str]]) -> np.ndarray:
        rows = [torch.tensor([self.rows[item] for item in history[-MAX_LEN:]]) for history in histories]
        tokens, lengths = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True), torch.tensor(list(map(len, rows)))
        batches = zip(tokens.split(BATCH_SIZE), lengths.split(BATCH_SIZE), strict=True)
        return torch.cat([self.model(*batch) for batch in batches]).numpy()

    def print_verdict(self, name: str, key: Any, k: int) -> None:
        def recommend(history: list[str]) -> list[str]:
            return [
                self.items[row]
                for row in np.argsort(-self.item_embedding.numpy() @ self.compute_states([history])[0])[:k]
            ]

        evidence = aow.verify(key, recommend, top_k=k, max_queries=4000)
        print(f"  {name}: {evidence.verdict}, p = {evidence.p_value:.1e} from {evidence.probes} top-{k} lists")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", help="it holds clean.txt, injected.txt and their spread key, example.key")
    parser.add_argument("--epochs", type=int, default=3)
    args, _ = parser.parse_known_args()
    warnings.simplefilter("ignore")
    os.chdir(args.directory)  # RecBole writes its logs and checkpoints in the working directory

    config, dataset, (training, validation, test) = load_data("clean", Path("clean.txt"), args.epochs)
    trainer = Trainer(config, SASRec(config, training.dataset))
    trainer.fit(training, validation, verbose=False)
    model = SASRec(config, training.dataset)
    model.load_state_dict(torch.load(trainer.saved_model_file, weights_only=False)["state_dict"])  # our own file

    def print_metrics(name: str, served: RecBoleService) -> None:
        trainer.model = served.model
        print(f"{name}:", {metric: float(value) for metric, value in trainer.evaluate(test, False).items()})

    def copy_with_embedding(item_embedding: np.ndarray) -> RecBoleService:
        served = RecBoleService(copy.deepcopy(model), dataset)
        served.item_embedding.copy_(torch.from_numpy(item_embedding))
        return served

    def compute_states_with(item_embedding: np.ndarray, histories: list[list[str]]) -> np.ndarray:
        return copy_with_embedding(item_embedding).compute_states(histories)

    unmarked = RecBoleService(model, dataset)
    print_metrics("unmarked", unmarked)
    counts = np.bincount(training.dataset.inter_feat["item_id"], minlength=len(unmarked.items) + 1)[1:]
    for seed in range(KEY_COUNT):  # seeded so that the example repeats; for real use, leave the seed out
        arrays = unmarked.items, counts.tolist(), unmarked.item_embedding.numpy()
        options = {"logits": True, "states_with": compute_states_with, "mean_length": counts.sum() / dataset.user_num}
        key, item_embedding = aow.mark(*arrays, unmarked.compute_states, seed=seed, **options)
        marked = copy_with_embedding(item_embedding)
        print_metrics(f"grain, key {seed}", marked)
        marked.print_verdict("the marked model", key, 10)
        unmarked.print_verdict("the unmarked model", key, 10)

    config, injected, (training, _, _) = load_data("injected", Path("injected.txt"), epochs=1)
    tuned = copy.deepcopy(model)
    Trainer(config, tuned).fit(training, verbose=False, saved=False)
    assert RecBoleService(tuned, injected).items == unmarked.items  # added users come last, and bring no new item
    print_metrics("one more epoch, on the injected log", RecBoleService(tuned, injected))
    RecBoleService(tuned, injected).print_verdict("that model", aow.Key.load("example.key"), 100)
    unmarked.print_verdict("the unmarked model", aow.Key.load("example.key"), 100)


if __name__ == "__main__":
    main()

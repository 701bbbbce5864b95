"""Continuing a trained model on a dataset that may have new items, and may lack old ones."""

from dataclasses import replace

import torch
from torch import Tensor

from aowkit.console import InputError
from aowkit.logs.dataset import Dataset
from aowkit.nn.serving import Service

CATALOG_INDEPENDENT_RULES = {"exclude_seen", "popular", "shuffle"}


def extend_catalog(trained: Service, dataset: Dataset, counts: Tensor) -> Service:
    """Copy `trained`, with all of its items and serving rules, and append the items that only `dataset` has.

    `counts` has the number of training events of each of the dataset's items.
    """
    index_map = trained.build_index_map(dict(zip(dataset.items, counts.tolist(), strict=True)), "the dataset")
    is_new = index_map < 0
    new_items = [item for item, index in zip(dataset.items, index_map.tolist(), strict=True) if index < 0]
    fixed_rules = {rule.name for rule in trained.rules} - CATALOG_INDEPENDENT_RULES
    if new_items and fixed_rules:
        raise InputError(f"the serving rule {min(fixed_rules)} cannot cover the dataset's {len(new_items)} new items")

    # The dataset may repeat the earlier events, so a sum would count those twice.
    known_counts = trained.counts.scatter_reduce(0, index_map[~is_new], counts[~is_new], "amax")
    all_counts = torch.cat([known_counts, counts[is_new]])
    model = type(trained.model)(trained.model.config, all_counts)
    initial_weights = model.state_dict()
    weights = {name: tensor.cpu() for name, tensor in trained.model.state_dict().items()}
    known_count = len(trained.items)
    for name, tensor in weights.items():
        if tensor.shape != initial_weights[name].shape:  # a row for each item, then perhaps the mask token's
            new_rows = initial_weights[name][known_count : len(all_counts)]
            weights[name] = torch.cat([tensor[:known_count], new_rows, tensor[known_count:]])
    model.load_state_dict(weights)

    # The profiles adapt to the summary, and one day's events say little about the catalog.
    summary = max(dataset.summary, trained.dataset, key=lambda summary: summary["interactions"])
    items = trained.items + new_items
    return replace(trained, model=model, items=items, counts=all_counts, dataset={**summary, "items": len(items)})

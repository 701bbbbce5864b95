"""A model as a service: it knows its items' ids, and ranks them for any number of histories."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from aowkit import console
from aowkit.console import InputError
from aowkit.items import ItemIndex, check_same_catalog, report_missing_items
from aowkit.logs.dataset import DatasetSummary
from aowkit.nn.base import Recommender
from aowkit.nn.rules import EXCLUDED_SCORE, RULES, Rule, RuleSetting
from aowkit.nn.sequences import Sequences
from aowkit.provenance import Provenance

HISTORIES_PER_CHUNK = 2**16
TOKENS_PER_BATCH = {"cpu": 2**12, "cuda": 2**17}  # a CPU is fastest while a batch stays in its cache
SCORES_PER_CHUNK = {"cpu": 2**20, "cuda": 2**26}
MIN_ROWS_PER_CHUNK = 128  # with fewer, reading the item embedding takes most of the time
MAX_UNPADDED_LENGTH = 32  # each new shape costs oneDNN a new kernel, so longer histories share a few lengths
LENGTH_MULTIPLE = 8


@dataclass(frozen=True, eq=False)
class Service:
    model: Recommender  # its item i is items[i]
    items: list[str]
    counts: Tensor  # (item_count,) training events
    dataset: DatasetSummary  # of the training data; the profiles adapt to it
    rules: tuple[Rule, ...] = ()  # none in the paper
    provenance: Provenance = field(default_factory=Provenance)

    @property
    def device(self) -> torch.device:
        return self.model.table.device

    @property
    def popularity(self) -> dict[str, int]:
        """Each item's number of training events."""
        return dict(zip(self.items, self.counts.tolist(), strict=True))

    @property
    def excludes_seen(self) -> bool:
        return any(rule.name == "exclude_seen" for rule in self.rules)

    @functools.cached_property
    def item_index(self) -> ItemIndex:
        return ItemIndex(self.items)

    def with_rule(self, name: str, setting: RuleSetting = None, other: Service | None = None) -> Service:
        if name not in RULES:
            raise InputError(f"the rule {name!r} is not one of {', '.join(RULES)}")
        return replace(self, rules=(*self.rules, Rule(name, setting, other)))

    def build_index_map(self, counts: Mapping[str, int], source_name: str) -> Tensor:
        """The model's index for each item of another catalog, or -1. An unrelated catalog is refused."""
        if list(counts) == self.items and list(counts.values()) == self.counts.tolist():
            return torch.arange(len(counts))
        check_same_catalog(self.popularity, counts, "the model", source_name)
        report_missing_items(counts, self.item_index, source_name, "the model")
        return torch.tensor([self.item_index[item] for item in counts])

    def encode_histories(self, histories: Iterable[Sequence[str]]) -> Sequences:
        """From ids to indices. Ids that the model does not know are dropped."""
        indices = [list(map(self.item_index.__getitem__, history)) for history in histories]
        return Sequences.from_lists(indices).drop_unknown_items()

    @torch.no_grad()
    def compute_states(self, histories: Sequences) -> Tensor:
        """Each history's state, or zeros for an empty one. Batches are bucketed by length, to minimize padding."""
        model = self.model.eval()
        histories = histories.to(self.device).take_last(model.max_history_length)
        nonempty_count = int(histories.lengths.count_nonzero())
        order = histories.lengths.argsort(descending=True, stable=True)[:nonempty_count]
        sorted_lengths = histories.lengths[order].tolist()
        states = model.table.new_zeros(len(histories), model.config.width)
        start = 0
        while start < len(order):
            length = sorted_lengths[start]
            if length > MAX_UNPADDED_LENGTH:
                length = min(LENGTH_MULTIPLE * math.ceil(length / LENGTH_MULTIPLE), model.max_history_length)
            batch_size = max(1, TOKENS_PER_BATCH[self.device.type] // (length + 1))
            rows = order[start : start + batch_size]
            tokens, _ = histories[rows].to_padded(length)
            states[rows] = model(model.build_inference_batch(tokens, histories.lengths[rows]))[:, 0]
            start += len(rows)
        return states

    @torch.no_grad()
    def iter_scores(self, histories: Sequences) -> Iterator[tuple[slice, Tensor]]:
        """Yield chunks of `histories`, with the float32 scores that are served: (chunk_size, item_count)."""
        histories = histories.to(self.device)
        chunk_size = max(MIN_ROWS_PER_CHUNK, SCORES_PER_CHUNK[self.device.type] // len(self.items))
        with console.create_progress_bar("ranking", len(histories), "history") as progress_bar:
            for offset in range(0, len(histories), HISTORIES_PER_CHUNK):
                states = self.compute_states(histories[offset : offset + HISTORIES_PER_CHUNK])
                if not states.isfinite().all():
                    raise InputError("the model's scores are NaN or infinite")
                for start in range(0, len(states), chunk_size):
                    scores = self.model.compute_logits(states[start : start + chunk_size])
                    chunk = slice(offset + start, offset + start + len(scores))
                    scores.index_fill_(0, (histories[chunk].lengths == 0).nonzero()[:, 0], EXCLUDED_SCORE)
                    for rule in self.rules:
                        RULES[rule.name](scores, histories[chunk], self, rule)
                    yield chunk, scores
                    progress_bar.update(len(scores))

    def compute_scores(self, histories: Sequences) -> Tensor:
        return torch.cat([scores for _, scores in self.iter_scores(histories)])

    def compute_top_k(self, histories: Sequences, k: int) -> Tensor:
        """Each history's best items, best first: (history_count, k). If too few can be served, the rest are -1."""
        top_items = torch.empty(len(histories), min(k, len(self.items)), dtype=torch.long, device=self.device)
        for chunk, scores in self.iter_scores(histories):
            top_scores, items = scores.topk(top_items.shape[1])
            top_items[chunk] = items.masked_fill(top_scores == EXCLUDED_SCORE, -1)
        return top_items

    def rank_last_items(self, cases: Sequences) -> Tensor:
        """The rank, from 1, of each sequence's last item given the others. Ties count against it."""
        targets = cases.get_last_items().to(self.device)
        ranks = torch.empty(len(cases), dtype=torch.float64, device=self.device)
        for chunk, scores in self.iter_scores(cases.drop_last_items()):
            target_scores = scores.gather(1, targets[chunk, None])
            lower_counts = scores.lt_(target_scores).sum(1).double()
            ranks[chunk] = torch.where(target_scores[:, 0] > EXCLUDED_SCORE, len(self.items) - lower_counts, math.inf)
        return ranks.cpu()

    def rank_last_ids(self, sequences: Sequence[Sequence[str]]) -> Tensor:
        """The same for sequences of ids. A last item that the model cannot rank has an infinite rank."""
        cases = self.encode_histories(sequences)
        has_known_target = torch.tensor([self.item_index[sequence[-1]] >= 0 for sequence in sequences])
        is_rankable = has_known_target & (cases.lengths > 1)
        ranks = torch.full(is_rankable.shape, math.inf, dtype=torch.float64)
        return ranks.masked_scatter(is_rankable, self.rank_last_items(cases[is_rankable]))

    def recommend(self, histories: Iterable[Sequence[str]], k: int) -> list[list[str]]:
        """Top-k ids for histories of ids."""
        top_items = self.compute_top_k(self.encode_histories(histories), k).tolist()
        return [[self.items[index] for index in row if index >= 0] for row in top_items]

    def rank(self, history: Sequence[str]) -> Iterator[str]:
        """All ids, best first, as `aow.generate` expects them."""
        (scores,) = self.compute_scores(self.encode_histories([history]))
        return map(self.items.__getitem__, scores.argsort(descending=True, stable=True).cpu().numpy())

"""Beyond the paper: an attacker distinguishes a grain key's queries from real histories, with the stolen model."""

import torch
import torch.nn.functional as F
from torch import Tensor

from aowkit.nn.scorer import Scorer
from aowkit.nn.sequences import Sequences

# The heuristic's idea of a query: a context of related items, then one item and three groups of three.
SUFFIX_LENGTH = 10
GROUP_SIZE = 3
MAX_CONTEXT_LENGTH = 30
MAX_PLAUSIBLE_RANK = 400
MIN_RELATED_FRACTION = 0.7  # of the context, within that rank

# The classifier
MAX_HISTORY_LENGTH = 200
SAMPLED_POSITION_COUNT = 32  # evenly spaced in a history
HIDDEN_SIZE = 32
TRAINING_STEPS = 200
LEARNING_RATE = 0.01
WEIGHT_DECAY = 0.5
SCORES_PER_CHUNK = 2**22

ClassifierWeights = dict[str, Tensor]  # checkpoints store its keys


def compute_item_ranks(victim: Scorer, histories: Sequences, items: Tensor) -> Tensor:
    scores = victim.model.compute_logits(victim.compute_states(histories))
    return scores.argsort(1, descending=True).argsort(1).gather(1, items)


def flag_by_heuristic(victim: Scorer, histories: Sequences) -> Tensor:
    """Flags the queries of format 2 keys: short histories that the model finds too plausible."""
    has_query_length = (histories.lengths >= SUFFIX_LENGTH) & (histories.lengths <= SUFFIX_LENGTH + MAX_CONTEXT_LENGTH)
    candidates = histories[has_query_length]
    suffixes, _ = candidates.take_last(SUFFIX_LENGTH).to_padded(SUFFIX_LENGTH)
    contexts, valid_mask = candidates.take_first(candidates.lengths - SUFFIX_LENGTH).to_padded(MAX_CONTEXT_LENGTH)
    context_ranks = compute_item_ranks(victim, Sequences.from_matrix(suffixes[:, :1]), contexts)
    is_related = valid_mask & (context_ranks < MAX_PLAUSIBLE_RANK)
    is_plausible = is_related.sum(1) >= MIN_RELATED_FRACTION * valid_mask.sum(1)
    for start in range(1, SUFFIX_LENGTH, GROUP_SIZE):
        prefixes = Sequences.from_matrix(suffixes[:, :start])
        group_ranks = compute_item_ranks(victim, prefixes, suffixes[:, start : start + GROUP_SIZE])
        is_plausible &= (group_ranks < MAX_PLAUSIBLE_RANK).all(1)
    return has_query_length.masked_scatter(has_query_length, is_plausible)


def compute_position_features(victim: Scorer, prefixes: Sequences, log_counts: Tensor, directions: Tensor) -> Tensor:
    """How each prefix's last item follows the others, in itself and against the model's expectation: (prefixes, 9)."""
    contexts = prefixes.drop_last_items()
    items = prefixes.get_last_items()
    previous_items = contexts.get_last_items()
    scores = victim.model.compute_logits(victim.compute_states(contexts))
    item_scores = scores.gather(1, items[:, None])
    scores[torch.repeat_interleave(contexts.lengths), contexts.flatten()] = scores.min()
    probabilities = scores.softmax(1)
    offsets = contexts.lengths.cumsum(0) - contexts.lengths
    context_directions = F.normalize(F.embedding_bag(contexts.flatten().long(), directions, offsets))
    context_similarities = (context_directions * directions[items]).sum(1)
    features = [
        item_scores[:, 0] - scores.logsumexp(1),
        item_scores[:, 0] - (probabilities * scores).sum(1),
        (scores > item_scores).sum(1).log1p(),
        log_counts[items],
        log_counts[items] - probabilities @ log_counts,
        (items > previous_items).float(),  # some logs order their ties by id
        (directions[items] * directions[previous_items]).sum(1),
        context_similarities,
        context_similarities - (context_directions * (probabilities @ directions)).sum(1),
    ]
    return torch.stack(features, 1)


def compute_history_features(victim: Scorer, histories: Sequences) -> Tensor:
    """For histories of two items or more: (history_count, feature_count)."""
    full_lengths = histories.lengths
    histories = histories.take_last(MAX_HISTORY_LENGTH)
    log_counts = victim.counts.to(victim.device).log1p()
    item_embedding = victim.model.item_embedding
    directions = F.normalize(item_embedding - item_embedding.mean(0))

    fractions = torch.arange(1, SAMPLED_POSITION_COUNT + 1, device=victim.device) / SAMPLED_POSITION_COUNT
    prefix_lengths = 1 + ((histories.lengths[:, None] - 1) * fractions).ceil().long()
    repeated_histories = histories[torch.arange(len(histories)).repeat_interleave(SAMPLED_POSITION_COUNT)]
    prefixes = repeated_histories.take_first(prefix_lengths.flatten())
    chunk_size = max(1, SCORES_PER_CHUNK // len(item_embedding))
    chunks = [
        compute_position_features(victim, prefixes[start : start + chunk_size], log_counts, directions)
        for start in range(0, len(prefixes), chunk_size)
    ]
    by_position = torch.cat(chunks).view(len(histories), SAMPLED_POSITION_COUNT, -1)
    first_quarter, *_, last_quarter = by_position.chunk(4, 1)
    position_summaries = [by_position.mean(1), by_position.std(1), first_quarter.mean(1), last_quarter.mean(1)]

    tokens, valid_mask = histories.to_padded(MAX_HISTORY_LENGTH)
    global_features = [
        full_lengths.log(),
        log_counts[tokens[:, 0]],
        (log_counts[tokens] * valid_mask).sum(1) / valid_mask.sum(1),
        ((tokens[:, 1:] > tokens[:, :-1]) & valid_mask[:, 1:]).sum(1) / (histories.lengths - 1),
    ]
    return torch.cat([*position_summaries, torch.stack(global_features, 1)], 1)


def compute_query_logits(classifier: ClassifierWeights, features: Tensor) -> Tensor:
    weights = {name: tensor.to(features.device) for name, tensor in classifier.items()}
    hidden = F.gelu((features - weights["mean"]) / weights["deviation"] @ weights["inner"] + weights["inner_bias"])
    return hidden @ weights["outer"] + weights["outer_bias"]


def train_classifier(
    victim: Scorer, real_histories: Sequences, queries: Sequences, held_out: Sequences, false_positive_rate: float
) -> ClassifierWeights:
    """The threshold flags a fraction `false_positive_rate` of the `held_out` real histories."""
    features = torch.cat([compute_history_features(victim, real_histories), compute_history_features(victim, queries)])
    features = features.cpu()
    labels = (torch.arange(len(features)) >= len(real_histories)).float()
    parameters = {
        "inner": torch.randn(features.shape[1], HIDDEN_SIZE) / features.shape[1],
        "inner_bias": torch.zeros(HIDDEN_SIZE),
        "outer": torch.randn(HIDDEN_SIZE) / HIDDEN_SIZE,
        "outer_bias": torch.zeros(()),
    }
    classifier = parameters | {"mean": features.mean(0), "deviation": features.std(0).clamp(min=torch.finfo().eps)}
    trainable = [parameter.requires_grad_() for parameter in parameters.values()]
    optimizer = torch.optim.AdamW(trainable, LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    with torch.enable_grad():
        for _ in range(TRAINING_STEPS):
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(compute_query_logits(classifier, features), labels).backward()
            optimizer.step()
    classifier = {name: tensor.detach() for name, tensor in classifier.items()}
    held_out_logits = compute_query_logits(classifier, compute_history_features(victim, held_out).cpu())
    classifier["outer_bias"] -= held_out_logits.quantile(1 - false_positive_rate)
    return classifier


def flag_by_classifier(victim: Scorer, histories: Sequences, classifier: ClassifierWeights) -> Tensor:
    is_classifiable = histories.lengths > 1
    if not is_classifiable.any():
        return is_classifiable
    logits = compute_query_logits(classifier, compute_history_features(victim, histories[is_classifiable]))
    return is_classifiable.masked_scatter(is_classifiable, logits > 0)

"""Beyond the paper: more attacks. Each is a function from a copy of the victim to the attacker's service.

python thief.py prune --victim marked.pt --ratio 0.5 --out pruned.pt
"""

import argparse
import copy
import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import aow
import checkpoints
import evaluate
import mark
import profiles
import train
from aowkit import console, plugins
from aowkit.console import InputError
from aowkit.logs.dataset import Dataset
from aowkit.nn import query_detector
from aowkit.nn.job import run_job
from aowkit.nn.objectives import NextItemObjective
from aowkit.nn.resume import ResumeFile
from aowkit.nn.sequences import Sequences, split_leave_one_out
from aowkit.nn.serving import Service
from aowkit.nn.training_config import LIST_LENGTH
from aowkit.provenance import Provenance
from attacks import create_attacker_model, shuffle_real_users
from profiles import Recipe

NEIGHBOR_COUNT = 20
ITEMS_PER_CHUNK = 128
DEMOTION_BIAS = 1000  # far more than any score
SAMPLED_HISTORY_COUNT = 4096  # to estimate the covariance of the victim's states
SAMPLED_HISTORY_LENGTH = 8
DETECTOR_EXAMPLE_COUNT = 4000  # of each class
DETECTOR_HELD_OUT_DIVISOR = 4  # a quarter of the attacker's users set the threshold
MIN_PREFIX_FRACTION = 0.7  # of a real history; prefixes give the detector more examples
SCAN_CONTEXT_LENGTHS = (0, 0, 2, 4, 8)  # the scan queries each item alone, and after this many popular items

AttackFunction = Callable[..., Service]


class Attack(NamedTuple):
    function: AttackFunction
    flags: tuple[str, ...]


ATTACKS: dict[str, Attack] = {}  # by subcommand
FLAG_OPTIONS: dict[str, dict[str, Any]] = {
    "data": {"required": True, "help": "a prepared dataset"},
    "ratio": {"type": console.parse_fraction, "help": "a fraction of the users, weights, directions or items"},
    "other": {"required": True, "help": "a second model with the same items"},
    "top": {"type": console.parse_positive_int, "help": "how many of the best items"},
    "divert": {"type": console.parse_fraction, "help": "the fraction of real users that the attacker's model serves"},
    "pairs": {"type": console.parse_positive_int, "help": "how many pairs to suppress after each item"},
    "shortest": {"type": console.parse_positive_int, "help": "the minimum history length that the model serves"},
    "size": {"type": console.create_number_parser(float, 0), "help": "its strength"},
    "weight": {"type": console.create_number_parser(float, 1e-6), "help": "of the other model's scores"},
}


def attack(*flags: str, name: str | None = None) -> Callable[[AttackFunction], AttackFunction]:
    """Register a function as a subcommand with these flags. A flag that is not in FLAG_OPTIONS is a float."""

    def register_attack(function: AttackFunction) -> AttackFunction:
        @functools.wraps(function)
        @torch.no_grad()
        def attack_copy(victim: Service, *arguments: Any, **options: Any) -> Service:
            return function(copy.deepcopy(victim), *arguments, **options)

        plugins.add_to_registry(ATTACKS, name or function.__name__.replace("_", "-"), Attack(attack_copy, flags))
        return attack_copy

    return register_attack


def check_same_items(victim: Service, other: Service) -> Service:
    if other.items != victim.items:
        raise InputError("--other has other items than --victim")
    return other


def get_least_popular_items(victim: Service, ratio: float) -> Tensor:
    return victim.counts.argsort(stable=True)[: int(ratio * len(victim.items))]


def sample_popular_items(victim: Service, row_count: int, length: int) -> Tensor:
    """Random items, in proportion to their popularity: (row_count, length)."""
    cumulative_counts = victim.counts.double().add(1).cumsum(0)
    points = torch.rand(row_count, length, dtype=torch.float64) * cumulative_counts[-1]
    return torch.searchsorted(cumulative_counts, points)


def find_nearest_neighbors(item_embedding: Tensor) -> Tensor:
    """Each item's most similar items by cosine: (item_count, NEIGHBOR_COUNT)."""
    directions = F.normalize(item_embedding - item_embedding.mean(0))
    k = min(NEIGHBOR_COUNT + 1, len(item_embedding))
    nearest = (F.linear(chunk, directions).topk(k).indices for chunk in directions.split(ITEMS_PER_CHUNK))
    return torch.cat([items[:, 1:] for items in nearest])


# Attacks on the weights


@attack("data", "ratio", name="honest")
def train_independent_model(
    victim: Service, data: Dataset, ratio: float = 0.2, recipe: Recipe = Recipe(), resume: ResumeFile | None = None
) -> Service:
    """No theft: train the victim's architecture from scratch, on the real users that `finetune --real` has."""
    torch.manual_seed(recipe.seed)
    users = shuffle_real_users(data, victim)
    training, validation, _ = split_leave_one_out(users[: max(1, round(ratio * len(users)))])
    service = create_attacker_model(victim, recipe, training.count_items(len(victim.items)))
    service = replace(service, provenance=Provenance(evaluate.hash_training_data(data)))
    summary = victim.dataset | {"users": len(training), "interactions": int(training.lengths.sum())}
    config = recipe.get_training_config(summary, "train", service.model)
    with torch.enable_grad():
        return train.fit_model(NextItemObjective(service, training, [validation], config), resume)


@attack("ratio", name="prune")
def prune_weights(victim: Service, ratio: float = 0.5) -> Service:
    """Zero the smallest weights of every matrix, embeddings included."""
    for weights in victim.model.parameters():
        if weights.ndim == 2 and (pruned_count := int(ratio * weights.numel())):
            threshold = weights.abs().flatten().kthvalue(pruned_count).values
            weights.masked_fill_(weights.abs() <= threshold, 0)
    return victim


@attack("other", name="average")
def average_weights(victim: Service, other: Service) -> Service:
    """Two licensees collude and average their copies' weights."""
    other_model = check_same_items(victim, other).model
    if other_model.config != victim.model.config:
        raise InputError("only copies of one model can be averaged, and these differ in architecture")
    for weights, other_weights in zip(victim.model.parameters(), other_model.parameters(), strict=True):
        weights.lerp_(other_weights, 0.5)
    return victim


@attack("ratio", name="demote")
def demote_cold_items(victim: Service, ratio: float = 0.8) -> Service:
    """Rank the least popular items below all others, since targets tend to be unpopular."""
    victim.model.item_bias[get_least_popular_items(victim, ratio)] -= DEMOTION_BIAS
    return victim


@attack("ratio", name="forget")
def merge_cold_embeddings(victim: Service, ratio: float = 0.2) -> Service:
    """Give the least popular items one shared embedding, since cold items make good triggers."""
    cold_items = get_least_popular_items(victim, ratio)
    victim.model.table[cold_items] = victim.model.table[cold_items].mean(0)
    return victim


@attack("size", name="noise")
def add_embedding_noise(victim: Service, size: float = 0.3) -> Service:
    """Add Gaussian noise to the item embeddings, at this multiple of their standard deviation."""
    embedding = victim.model.table
    embedding.add_(size * embedding.std() * torch.randn_like(embedding))
    return victim


@attack("ratio", name="project")
def project_embeddings(victim: Service, ratio: float = 0.5) -> Service:
    """Remove from the item embeddings the directions in which states vary least, where grain is largest."""
    histories = Sequences.from_matrix(sample_popular_items(victim, SAMPLED_HISTORY_COUNT, SAMPLED_HISTORY_LENGTH))
    states = victim.compute_states(histories)
    weakest_directions = torch.linalg.eigh(states.T @ states).eigenvectors[:, : int(ratio * states.shape[1])]
    item_embedding = victim.model.item_embedding
    item_embedding -= item_embedding @ weakest_directions @ weakest_directions.T
    return victim


@attack("ratio", name="reflect")
def reflect_cold_embeddings(victim: Service, ratio: float = 0.7) -> Service:
    """Reflect the least popular items through their neighbors' mean, so that their grain cancels the others'."""
    item_embedding = victim.model.item_embedding
    cold_items = get_least_popular_items(victim, ratio)
    neighbor_means = F.embedding_bag(find_nearest_neighbors(item_embedding), item_embedding, mode="mean")
    item_embedding[cold_items] = 2 * neighbor_means[cold_items] - item_embedding[cold_items]
    return victim


@attack("size", name="remark")
def add_attacker_grain(victim: Service, size: float = 1.0) -> Service:
    """Add the attacker's own grain, at this strength."""
    mark.add_grain(victim, size, seed=int(torch.randint(2**30, 2**31, ())))  # no experiment's key has such a seed
    return victim


# Attacks on the lists, as serving rules. aowkit/nn/rules.py applies them.


@attack("top", name="shuffle")
def shuffle_top_items(victim: Service, top: int = 10) -> Service:
    """Section 3.4's simple attack: serve the best items in random order."""
    return victim.with_rule("shuffle", top)


@attack("shortest", name="popular")
def serve_popular_items(victim: Service, shortest: int = 5) -> Service:
    """Serve the most popular items to short histories, as real services do."""
    return victim.with_rule("popular", shortest)


@attack("other", "top", name="rerank")
def rerank_candidates(victim: Service, other: Service, top: int = 50) -> Service:
    """Use the stolen model only to order the best items of the attacker's model, as a two-stage system does."""
    return victim.with_rule("rerank", top, check_same_items(victim, other))


@attack("other", "weight", name="blend")
def blend_scores(victim: Service, other: Service, weight: float = 1.0) -> Service:
    """Add the scores of the attacker's model."""
    return victim.with_rule("blend", weight, check_same_items(victim, other))


@attack("other", "ratio", name="route")
def route_traffic(victim: Service, other: Service, ratio: float = 0.1) -> Service:
    """Let the stolen model serve only a fraction of the traffic."""
    return victim.with_rule("route", ratio, check_same_items(victim, other))


@attack("other", name="spot-by-rule")
def divert_by_heuristic(victim: Service, other: Service) -> Service:
    """Serve from the attacker's model whatever a fixed heuristic flags as an owner's query."""
    return victim.with_rule("divert", None, check_same_items(victim, other))


@attack("other", "data", "ratio", "divert", name="spot")
def divert_by_classifier(
    victim: Service, other: Service, data: Dataset, ratio: float = 0.2, divert: float = 0.45
) -> Service:
    """The same with a classifier, trained on the attacker's users and on queries generated as the owner's are."""
    users = shuffle_real_users(data, victim)
    users = users[: round(ratio * len(users))].to(victim.device)
    users = users[users.lengths > 2]
    held_out_count = len(users) // DETECTOR_HELD_OUT_DIVISOR
    if not held_out_count:
        raise InputError(f"--ratio {ratio} gives too few users to train a query detector on")
    training_users = users[held_out_count:]
    training_users = training_users[torch.arange(DETECTOR_EXAMPLE_COUNT) % len(training_users)]
    fractions = torch.empty(len(training_users), device=victim.device).uniform_(MIN_PREFIX_FRACTION, 1)
    real_histories = training_users.take_first((fractions * training_users.lengths).ceil().long())
    attacker_key = mark.add_grain(copy.deepcopy(victim), seed=0)
    queries = victim.encode_histories(aow.queries([attacker_key])[:DETECTOR_EXAMPLE_COUNT]).to(victim.device)
    classifier = query_detector.train_classifier(victim, real_histories, queries, users[:held_out_count], divert)
    return victim.with_rule("divert", classifier, check_same_items(victim, other))


def compute_item_states(victim: Service) -> Tensor:
    """The mean state after each item, over several contexts: (item_count, width)."""
    items = torch.arange(len(victim.items))
    total = torch.zeros_like(victim.model.item_embedding)
    for length in SCAN_CONTEXT_LENGTHS:
        histories = torch.cat([sample_popular_items(victim, len(items), length), items[:, None]], 1)
        total += victim.compute_states(Sequences.from_matrix(histories))
    return total / len(SCAN_CONTEXT_LENGTHS)


@attack("pairs", name="scan")
def block_anomalous_pairs(victim: Service, pairs: int = 5) -> Service:
    """Query every item, and never serve the successors that look most like a watermark's targets."""
    item_embedding = victim.model.item_embedding
    states = compute_item_states(victim)
    neighbors = find_nearest_neighbors(item_embedding)
    neighbor_states = F.embedding_bag(neighbors, states, mode="mean")
    neighbor_embedding = F.embedding_bag(neighbors, item_embedding, mode="mean")
    mean_state = states.mean(0)[:, None]
    k = min(LIST_LENGTH, len(victim.items))
    rank_scores = -torch.arange(1, k + 1, device=victim.device).log()
    blocked_items = []
    with console.create_progress_bar("scanning", len(victim.items), "item") as progress_bar:
        for chunk in torch.arange(len(victim.items), device=victim.device).split(ITEMS_PER_CHUNK):
            chunk_states = states[chunk, :, None]  # (chunk_size, width, 1)
            successors = victim.model.compute_logits(states[chunk]).topk(k).indices
            successor_embedding = item_embedding[successors]  # (chunk_size, k, width)
            features = [
                successor_embedding @ (chunk_states - neighbor_states[chunk, :, None]),  # similar items lack it
                (successor_embedding - neighbor_embedding[successors]) @ chunk_states,  # its own neighbors rank lower
                successor_embedding @ (chunk_states - mean_state),  # popularity does not explain it
                rank_scores[:, None].expand(len(chunk), k, 1),  # and it ranks high
            ]
            anomaly_scores = F.layer_norm(torch.stack(features)[..., 0], [k]).sum(0)  # each feature weighs the same
            blocked_items.append(successors.gather(1, anomaly_scores.topk(min(pairs, k)).indices))
            progress_bar.update(len(chunk))
    return victim.with_rule("block", torch.cat(blocked_items).cpu())


def takes_recipe(function: AttackFunction) -> bool:
    return "recipe" in inspect.signature(function).parameters


def print_make_definitions(plugin_paths: list[str]) -> None:
    """For robustness.mk: a word for each attack of these plugins, as NAME, then :data, :other or :recipe if needed."""
    builtin_names = set(ATTACKS)
    for path in plugin_paths:
        plugins.load_plugin(path)
    for name, (function, flags) in ATTACKS.items():
        if name not in builtin_names:
            inputs = [flag for flag in flags if flag in ("data", "other")] + ["recipe"] * takes_recipe(function)
            print(":".join([name, *inputs]))


def parse_arguments() -> argparse.Namespace:
    parser = console.create_parser(__doc__)
    add_command = parser.add_subparsers(required=True, dest="command").add_parser
    for name, (function, flags) in ATTACKS.items():
        command_parser = add_command(name, help=function.__doc__, description=function.__doc__)
        add = command_parser.add_argument
        add("--victim", required=True, help="the stolen checkpoint")
        add("--out", required=True, help="the checkpoint to write")
        for flag in flags:
            options = dict(FLAG_OPTIONS.get(flag, {"type": float, "help": ""}))
            if not options.get("required"):
                options["help"] += f" (default: {inspect.signature(function).parameters[flag].default})"
            add(console.to_flag(flag), **options)
        if takes_recipe(function):
            profiles.add_recipe_arguments(command_parser)
        else:
            add("--seed", type=console.parse_seed, default=0, help="for its random draws (default: 0)")
            console.add_device_argument(command_parser)
    return parser.parse_args()


def attack_from_arguments(args: argparse.Namespace, device: torch.device, resume: ResumeFile) -> Service:
    function, flags = ATTACKS[args.command]
    options = console.get_given_arguments(args, *flags)
    if "data" in options:
        options["data"] = Dataset.load(args.data)
    if "other" in options:
        options["other"] = checkpoints.load(args.other, device)
    if takes_recipe(function):
        options |= {"recipe": profiles.create_recipe(args), "resume": resume}
    victim = checkpoints.load(args.victim, device)
    torch.manual_seed(args.seed)
    return function(victim, **options)


def main() -> None:
    args = parse_arguments()
    run_job(args, functools.partial(attack_from_arguments, args))


if __name__ == "__main__":
    console.run_main(main)

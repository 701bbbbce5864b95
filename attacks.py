"""The paper's two attacks (section 4.6). Neither sees a key. thief.py has more.

python attacks.py distill --victim marked.pt --out student.pt
python attacks.py finetune --victim marked.pt --oracle oracle.pt --data ml-1m.npz --ratio 0.01 --out tuned.pt
"""

import argparse
import copy
import functools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

import checkpoints
import evaluate
import models
import profiles
import train
from aowkit import console
from aowkit.console import InputError
from aowkit.logs.dataset import Dataset
from aowkit.nn import spectral_init
from aowkit.nn.job import run_job
from aowkit.nn.objectives import DistillationObjective, NextItemObjective
from aowkit.nn.resume import ResumeFile
from aowkit.nn.sequences import Sequences, split_leave_one_out
from aowkit.nn.serving import Service
from aowkit.nn.training_config import LIST_LENGTH
from profiles import Recipe

QUERY_SOURCES = ("walk", "random", "real")

BlackBox = Callable[[Sequences], Tensor]  # from histories to their top-100 lists


def query_victim(victim: Service, histories: Sequences) -> Tensor:
    """Top-100 lists. One that is too short is padded with its own last item."""
    lists = victim.compute_top_k(histories, LIST_LENGTH).cpu()
    last_columns = ((lists >= 0).sum(1, keepdim=True) - 1).clamp(min=0)
    return torch.where(lists >= 0, lists, lists.gather(1, last_columns)).clamp(min=0)


def generate_sequences(black_box: BlackBox, item_count: int, sequence_count: int, length: int) -> tuple[Tensor, Tensor]:
    """Yue et al. 2021: start at random items, and repeatedly append a random item of the model's list.

    Returns the sequences, (sequence_count, length + 1), and each prefix's list, (sequence_count, length, k).
    """
    list_length = min(LIST_LENGTH, item_count)
    sequences = torch.randint(item_count, (sequence_count, length + 1))
    lists = torch.empty(sequence_count, length, list_length, dtype=torch.int32)
    with console.create_progress_bar("querying", sequence_count * length, "list") as progress_bar:
        for position in range(length):
            lists[:, position] = black_box(Sequences.from_matrix(sequences[:, : position + 1]))
            sampled_ranks = torch.randint(list_length, (sequence_count,))
            sequences[:, position + 1] = lists[torch.arange(sequence_count), position, sampled_ranks]
            progress_bar.update(sequence_count)
    return sequences, lists


def shuffle_real_users(dataset: Dataset, victim: Service) -> Sequences:
    """The training part of real histories, in random order. Held-out items stay unseen."""
    index_map = victim.build_index_map(evaluate.get_training_popularity(dataset), "the dataset")
    users = split_leave_one_out(Sequences.from_dataset(dataset)).training.remap_items(index_map)
    users = users[users.lengths > 0]
    return users[torch.randperm(len(users))]


def create_attacker_model(victim: Service, recipe: Recipe, counts: Tensor, model: str | None = None) -> Service:
    """An untrained model of the victim's size and items. It keeps the victim's counts only to identify its catalog."""
    config = victim.model.config
    max_len = recipe.overrides.get("max_len", config.max_len)
    options = config.options if model in (None, config.model) else None
    recommender = models.build_model(
        model or config.model, counts, max_len, config.fast, config.width, config.blocks, config.heads, options
    )
    return replace(victim, model=recommender.to(victim.device), rules=(), provenance=copy.copy(victim.provenance))


def distill(
    victim: Service,
    recipe: Recipe = Recipe(),
    queries: str = "walk",
    data: Dataset | None = None,
    model: str | None = None,
    resume: ResumeFile | None = None,
) -> Service:
    """Section 4.6.1: train a new model on the victim's top-100 lists, and nothing else.

    Args:
        queries: "walk" generates sequences as the paper does. "random" and "real" spend as many queries on random
            sequences, or on the histories in `data`.
        model: The student's architecture, if it is not the victim's.
    """
    if queries not in QUERY_SOURCES:
        raise InputError(f"queries={queries!r} is not one of {', '.join(QUERY_SOURCES)}")
    if (queries == "real") != (data is not None):
        raise InputError("--queries real and --data go together")
    torch.manual_seed(recipe.seed)
    config = recipe.get_training_config(victim.dataset, "distill", victim.model)
    black_box = functools.partial(query_victim, victim)
    item_count = len(victim.items)
    sequence_count = config.num_generated_sequences
    length = config.generated_length
    if queries == "walk":
        generated, lists = generate_sequences(black_box, item_count, sequence_count, length)
        sequences = Sequences.from_matrix(generated[:, :-1])
        lists = lists.flatten(0, 1)
    else:
        if data is None:
            sequences = Sequences.from_matrix(torch.randint(item_count, (sequence_count, length)))
        else:
            users = shuffle_real_users(data, victim).take_last(length)
            sequences = users[users.lengths.cumsum(0) <= sequence_count * length]
        lists = black_box(sequences.get_prefixes()).int()
    console.log_message(f"collected {len(lists):,} lists")

    student = create_attacker_model(victim, recipe, torch.bincount(lists.flatten(), minlength=item_count), model)
    if config.use_spectral_init:
        spectral_init.initialize_from_lists(student.model, sequences.get_prefixes(), lists)
    return train.fit_model(DistillationObjective(student, sequences, lists, config), resume)


def finetune(
    victim: Service,
    data: Dataset,
    oracle: Service | None = None,
    ratio: float = 0.01,
    recipe: Recipe = Recipe(),
    resume: ResumeFile | None = None,
) -> Service:
    """Section 4.6.2: continue training the victim on ratio x users sequences.

    They are generated from `oracle`, as in the paper. Without an oracle, they are real histories from `data`.
    """
    if not 0 < ratio <= 1:
        raise InputError(f"ratio={ratio} must be above 0 and at most 1")
    torch.manual_seed(recipe.seed)
    config = recipe.get_training_config(victim.dataset, "finetune", victim.model, is_warm_start=True)
    sequences = shuffle_real_users(data, victim)
    sequence_count = max(1, round(ratio * len(sequences)))
    if oracle:
        black_box = functools.partial(query_victim, oracle)
        generated, _ = generate_sequences(black_box, len(oracle.items), sequence_count, config.generated_length - 1)
        sequences = Sequences.from_matrix(generated).remap_items(
            victim.build_index_map(oracle.popularity, "the oracle")
        )
    else:
        recipe.reject_overrides("generated_length")
        victim = replace(victim, provenance=victim.provenance.after_training(evaluate.hash_training_data(data)))
    training, validation, _ = split_leave_one_out(sequences[:sequence_count])
    return train.fit_model(NextItemObjective(copy.deepcopy(victim), training, [validation], config), resume)


def parse_arguments() -> argparse.Namespace:
    parser = console.create_parser(__doc__)
    add_command = parser.add_subparsers(required=True, dest="command").add_parser

    distill_parser = add_command("distill", help="train a student on the victim's lists")
    add = distill_parser.add_argument
    add("--queries", choices=QUERY_SOURCES, default="walk", help="default: walk, which generates them autoregressively")
    add("--data", help="a prepared dataset, for real queries")
    add("--model", choices=list(models.MODELS), help="the student's architecture, if not the victim's")

    finetune_parser = add_command("finetune", help="continue training the victim on other sequences")
    add = finetune_parser.add_argument
    add("--data", required=True, help="a prepared dataset")
    add("--ratio", type=console.create_number_parser(float, 1e-9, 1), default=0.01, help="of its users (default: 0.01)")
    add_source = finetune_parser.add_mutually_exclusive_group(required=True).add_argument
    add_source("--oracle", help="the unmarked model that generates the sequences")
    add_source("--real", action="store_true", help="use real users from --data instead")

    for command_parser in distill_parser, finetune_parser:
        command_parser.add_argument("--victim", required=True, help="the stolen checkpoint")
        command_parser.add_argument("--out", required=True, help="the checkpoint to write")
        profiles.add_recipe_arguments(command_parser)
    return parser.parse_args()


def attack_from_arguments(args: argparse.Namespace, device: torch.device, resume: ResumeFile) -> Service:
    victim = checkpoints.load(args.victim, device)
    recipe = profiles.create_recipe(args)
    if args.command == "distill":
        data = Dataset.load(args.data) if args.data else None
        return distill(victim, recipe, args.queries, data, args.model, resume)
    oracle = checkpoints.load(args.oracle, device) if args.oracle else None
    return finetune(victim, Dataset.load(args.data), oracle, args.ratio, recipe, resume)


def main() -> None:
    args = parse_arguments()
    run_job(args, functools.partial(attack_from_arguments, args))


if __name__ == "__main__":
    console.run_main(main)

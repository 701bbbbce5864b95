"""Train a recommender, with or without a watermark (section 4.3).

    python train.py --data ml-1m.npz --out oracle.pt
    python train.py --data ml-1m.npz --out marked.pt --oracle oracle.pt --watermark owner.key

A killed run resumes when the same command is run again. Under torchrun, the processes share each batch.
"""

import argparse
import functools
import math
import random
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

import aow
import checkpoints
import evaluate
import models
import profiles
from aowkit import console, schemes
from aowkit.console import InputError
from aowkit.logs.dataset import Dataset
from aowkit.nn import distributed, fast_profile, run_log, warm_start
from aowkit.nn.base import Config
from aowkit.nn.device import CPU
from aowkit.nn.gro import GROObjective
from aowkit.nn.job import run_job
from aowkit.nn.objectives import NextItemObjective, Objective
from aowkit.nn.optim import Optimizer
from aowkit.nn.resume import ResumeFile, TrainingState
from aowkit.nn.sequences import Sequences, split_leave_one_out
from aowkit.nn.serving import Service
from aowkit.nn.training_config import TrainingConfig
from aowkit.nn.watermark_loss import LossFunction, WatermarkLoss, create_weighted_loss
from aowkit.options import Options, add_option_argument
from aowkit.provenance import Provenance
from profiles import Recipe

VALIDATION_COLUMNS = ("validation_ndcg@10", "watermark_ndcg@10")
WATERMARK_FLAGS = ("wdr", "weighted_loss", "validation_weight")
SEED_STRIDE = 1_000_003  # primes that keep the random streams of seeds, epochs and processes apart
RANK_STRIDE = 7_368_787
MIN_NOTABLE_GAIN = 0.05  # between the last two validations; a larger gain means that more epochs would pay
MULTI_SEQUENCE_WDR = 0.5  # the default for a key of several sequences, which share it
MIN_COPIES_PER_SEQUENCE = 20
MIN_SPREAD_RECALL = 0.75  # Recall@10 of a spread key's targets
MIN_EMBEDDED_RECALL = 0.5  # Recall@10 above which a model counts as already having a key

Watermark = aow.Key | Sequence[str]


def run_epoch(objective: Objective, optimizer: Optimizer, epoch: int) -> Iterator[None]:
    """Take one epoch's steps, yielding after each. Nothing in a step synchronizes with the device."""
    config = objective.config
    rank, _ = distributed.get_rank_and_world_size()
    seed = (config.seed * SEED_STRIDE + epoch) % 2**62  # by epoch, so that a resumed run equals an unbroken one
    objective.generator.manual_seed(seed)
    torch.manual_seed(seed + RANK_STRIDE * (rank + 1))
    objective.train()
    steps = range(epoch * objective.steps_per_epoch + 1, objective.total_steps + 1)
    for step, batch in zip(steps, objective.iter_batches(), strict=False):  # the budget may end within the epoch
        optimizer.accumulate_gradients(objective, batch)
        factor = fast_profile.get_learning_rate_factor(step / objective.total_steps) if config.is_fast else 1
        optimizer.step(config.learning_rate * factor)
        yield


def compute_validation_scores(objective: Objective) -> list[float]:
    """NDCG@10 on the users' validation set, and then on the watermark's, if there is one."""
    compute_ranks = objective.service.rank_last_items
    ranks_by_set = [distributed.map_across_ranks(compute_ranks, cases) for cases in objective.validation_sets]
    return [evaluate.compute_metrics(ranks)["ndcg@10"] for ranks in ranks_by_set]


def validate_epoch(objective: Objective, state: TrainingState) -> None:
    """Record the validation scores, and keep the weights if their weighted mean is the best so far."""
    scores = compute_validation_scores(objective)
    score = statistics.fmean(scores, [1, objective.config.validation_weight][: len(scores)])
    state.epoch_metrics[-1] |= dict(zip(VALIDATION_COLUMNS, scores, strict=False))
    state.validation_scores.append(score)
    if score == max(state.validation_scores):
        state.best_epoch = state.completed_epochs
        state.best_weights = {name: tensor.clone() for name, tensor in objective.model.state_dict().items()}


def log_best_epoch(objective: Objective, state: TrainingState) -> None:
    *earlier_scores, last_score = state.validation_scores
    is_improving = last_score > (1 + MIN_NOTABLE_GAIN) * max(earlier_scores, default=math.inf)
    message = f"validation score {max(state.validation_scores):.4f} after epoch {state.best_epoch}"
    message += f" of {state.completed_epochs}"
    if is_improving and not objective.config.is_warm_start:
        message += "; it was still improving, so try --longer 2"
    console.log_message(message)


def fit_model(objective: Objective, resume: ResumeFile | None = None) -> Service:
    """Train, and leave the model at its best validated checkpoint, which is never the untrained one."""
    config = objective.config
    optimizer = Optimizer(objective, config)
    state = resume.restore_state(objective, optimizer) if resume else TrainingState()
    epoch_count = math.ceil(objective.total_steps / objective.steps_per_epoch)
    validation_interval = math.ceil(epoch_count / fast_profile.VALIDATION_COUNT) if config.is_fast else 1
    completed_steps = state.completed_epochs * objective.steps_per_epoch
    with console.create_progress_bar("training", objective.total_steps, initial=completed_steps) as progress_bar:
        for epoch in range(state.completed_epochs, epoch_count):
            step_count = 0
            for _ in run_epoch(objective, optimizer, epoch):
                step_count += 1
                progress_bar.update()
            completed_steps += step_count
            mean_loss = optimizer.pop_loss_sum() / step_count
            state.epoch_metrics.append({"epoch": epoch + 1, "step": completed_steps, "loss": mean_loss})
            if not objective.model.table.isfinite().all():
                raise InputError(f"training diverged at --lr {config.learning_rate:g}; lower that or --wdr")
            state.completed_epochs = epoch + 1
            remaining_epochs = epoch_count - state.completed_epochs
            is_validation_due = remaining_epochs % validation_interval == 0 and not config.keep_last_checkpoint
            if is_validation_due or not remaining_epochs:
                validate_epoch(objective, state)
                progress_bar.set_postfix(validation=f"{state.validation_scores[-1]:.4f}", refresh=False)
            if resume and remaining_epochs:
                resume.save_state(state, objective, optimizer)
    objective.model.load_state_dict(state.best_weights)
    objective.model.zero_grad()
    if resume and distributed.is_main_process():
        run_log.write_metrics(resume.output_path, state.epoch_metrics)
        run_log.write_settings(resume.output_path, resume.arguments, objective, optimizer)
    if distributed.is_main_process() and not config.all_events:
        log_best_epoch(objective, state)
    return objective.service


def create_service(
    dataset: Dataset,
    training: Sequences,
    recipe: Recipe,
    init: Service | None,
    model: str | None,
    sizes: dict[str, int],
    model_options: Options,
) -> Service:
    """The model to train: a new one, or a copy of `init`. `sizes` may set its width, blocks and heads."""
    model = model or (init.model.config.model if init else "bert4rec")
    # Positions beyond the longest history would not be trained. A causal model's last item is only a target.
    trainable_length = int(training.lengths.max()) - (1 if models.get_model_class(model).causal else 0)
    max_len = max(2, min(recipe.get_max_len(dataset.summary), trainable_length))
    counts = training.count_items(len(dataset.items))
    torch.manual_seed(recipe.seed)
    if not init:
        recommender = models.build_model(
            model, counts, max_len, recipe.profile == "fast", options=model_options, **sizes
        )
        return Service(recommender, dataset.items, counts, dataset.summary)

    requested: dict[str, object] = {"model": model, **sizes} | (
        {"max_len": max_len} if "max_len" in recipe.overrides else {}
    )
    requested["options"] = {**init.model.config.options, **model_options}
    for name, value in requested.items():
        if value != getattr(init.model.config, name):
            raise InputError(
                f"--init keeps its architecture, with {name}={getattr(init.model.config, name)}, not {value}"
            )
    return warm_start.extend_catalog(init, dataset, counts)


def get_default_wdr(sequence_count: int, user_count: int) -> float:
    """The paper's watermark is one sequence. A key that has several shares a larger WDR among them."""
    if sequence_count == 1:
        return aow.WDR
    return max(MULTI_SEQUENCE_WDR, MIN_COPIES_PER_SEQUENCE * sequence_count / user_count)


def create_watermarked_objective(
    objective_class: type[NextItemObjective],
    service: Service,
    training: Sequences,
    validation: Sequences,
    config: TrainingConfig,
    watermark: Watermark,
) -> NextItemObjective:
    """Section 4.3: train on copies of the watermark too, or with a loss on it, and validate on its truncations too."""
    key = watermark if isinstance(watermark, aow.Key) else None
    if key:
        key.check_catalog(service.popularity, "the dataset")
    sequences = service.encode_histories(
        watermark.sequences if isinstance(watermark, aow.Key) else [watermark]
    ).tolist()
    config = replace(config, wdr=config.wdr or get_default_wdr(len(sequences), len(training)))
    copies: list[Sequence[int]] = []
    truncations: list[Sequence[int]] = []
    for sequence in sequences:
        new_copies, new_truncations = aow.create_watermark_data(sequence, len(training), config.wdr / len(sequences))
        copies += new_copies
        truncations += new_truncations
    probes = Sequences.from_lists(truncations)
    if key and key.probe_steps:
        probes = service.encode_histories(probe.sequence for probe in key.probes)
    if not truncations:
        raise InputError("the watermark cannot be embedded: its items are missing from the dataset")

    loss_function: LossFunction | None = None
    if config.use_weighted_loss:
        loss_function = create_weighted_loss(config.wdr)
    elif not copies:
        raise InputError(f"--wdr {config.wdr:g} gives no copies among {len(training):,} users; raise it")
    elif key and key.options is not None:  # a plugin's scheme
        scheme = schemes.create_custom_scheme(key.scheme, key.options)
        histories = scheme.insert_copies(training.tolist(), list(map(list, copies)), random.Random(config.seed))
        training = Sequences.from_lists(histories)
        loss_function = scheme.compute_loss
    else:
        training += copies
    objective = objective_class(service, training, [validation, probes], config)
    if loss_function:
        objective.watermark_loss = WatermarkLoss(service.model, probes, loss_function)
    return objective


def create_objective(
    dataset: Dataset,
    recipe: Recipe = Recipe(),
    *,
    init: Service | None = None,
    watermark: Watermark | None = None,
    wdr: float | None = None,
    weighted_loss: bool = False,
    validation_weight: float = 1.0,
    gro: bool = False,
    all_events: bool = False,
    model: str | None = None,
    sizes: dict[str, int] | None = None,
    model_options: Options | None = None,
    device: torch.device = CPU,
) -> NextItemObjective:
    """The model, its data and its loss, ready for `fit_model`. `train` describes the arguments."""
    users = Sequences.from_dataset(dataset)
    training, validation, _ = split_leave_one_out(users)
    if not len(training):
        raise InputError("too little to train on: no user has two events")
    training = users if all_events else training
    service = create_service(dataset, training, recipe, init, model, sizes or {}, model_options or {})
    service.model.to(device)

    training_hash = None if all_events else evaluate.hash_training_data(dataset)
    provenance = init.provenance.after_training(training_hash) if init else Provenance(training_hash)
    provenance.has_watermark_sequences |= watermark is not None
    service = replace(service, provenance=provenance)
    job = "gro" if gro else "train"
    if service.items != dataset.items:
        index_map = torch.tensor([service.item_index[item] for item in dataset.items])
        training = training.remap_items(index_map)
        validation = validation.remap_items(index_map)
    if init:
        has_new_events = training_hash is None or training_hash != init.provenance.training_hash
        if has_new_events and watermark is None and not gro:
            job = "update"
    config = recipe.get_training_config(service.dataset, job, service.model, is_warm_start=init is not None)
    config = replace(config, all_events=all_events)

    objective_class = GROObjective if gro else NextItemObjective
    if watermark is None:
        return objective_class(service, training, [validation], config)
    config = replace(config, wdr=wdr or 0, use_weighted_loss=weighted_loss, validation_weight=validation_weight)
    return create_watermarked_objective(objective_class, service, training, validation, config, watermark)


def train(
    dataset: Dataset,
    recipe: Recipe = Recipe(),
    oracle: Service | None = None,
    resume: ResumeFile | None = None,
    *,
    init: Service | None = None,
    watermark: Watermark | None = None,
    wdr: float | None = None,
    weighted_loss: bool = False,
    validation_weight: float = 1.0,
    gro: bool = False,
    all_events: bool = False,
    model: str | None = None,
    width: int | None = None,
    blocks: int | None = None,
    heads: int | None = None,
    model_options: Options | None = None,
    device: torch.device = CPU,
) -> Service:
    """Train a model, and leave every argument unchanged.

    Args:
        recipe: The profile, the seed, and any overrides of the hyperparameters.
        oracle: The unmarked model. Training starts from it, unless the profile starts from scratch.
        resume: Where to save the run's state between epochs.
        init: A model to start from, whatever the profile. It keeps its items and serving rules.
        watermark: A key, or a plain list of item ids, to embed.
        wdr: The watermark-to-data ratio: copies of the watermark for each user.
        weighted_loss: Add no copies, but a loss on the watermark with the weight `wdr`.
        validation_weight: The weight of the watermark's validation set, relative to the users'.
        gro: Train with the GRO baseline.
        all_events: Hold no validation or test items out.
        model, width, blocks, heads: The architecture, its hidden size, and its numbers of layers and attention heads.
        model_options: The hyperparameters of a plugin's model.
    """
    if oracle and init:
        raise InputError("oracle and init each name the model to start from; pass only one")
    if watermark is None and (wdr, weighted_loss, validation_weight) != (None, False, 1):
        raise InputError(f"{wdr=}, {weighted_loss=} and {validation_weight=} have no effect without a watermark")
    if wdr is not None and not wdr > 0:
        raise InputError(f"wdr={wdr} gives no copies; raise it")
    if gro and watermark is not None:
        raise InputError("gro and watermark are two defenses; pass only one")
    if oracle and not recipe.trains_watermark_from_scratch(dataset.summary):
        init = oracle
    elif oracle and watermark is None and not gro:
        return oracle  # from scratch, the control is the oracle
    sizes = {"width": width, "blocks": blocks, "heads": heads}
    objective = create_objective(
        dataset,
        recipe,
        init=init,
        watermark=watermark,
        wdr=wdr,
        weighted_loss=weighted_loss,
        validation_weight=validation_weight,
        model_options=model_options,
        gro=gro,
        all_events=all_events,
        model=model,
        sizes={name: size for name, size in sizes.items() if size is not None},
        device=device,
    )
    service = fit_model(objective, resume)
    if watermark is not None and distributed.is_main_process():
        warn_if_watermark_is_incomplete(service, watermark)
    return service


def warn_if_watermark_is_incomplete(service: Service, watermark: Watermark) -> None:
    miss_rate = 1 - evaluate.validity(service, watermark)["recall@1"]
    if miss_rate:
        advice = "Raise --wdr, or try --longer 2"
        console.log_message(f"warning: {miss_rate:.0%} of the watermark's targets are outside rank 1. {advice}")


def check_has_no_other_watermark(service: Service, key: aow.Key) -> None:
    """Two keys would accuse one copy. Embedding the same key again, with newer data, is allowed."""
    provenance = service.provenance
    has_this_key = evaluate.validity(service, key)["recall@10"] > MIN_EMBEDDED_RECALL
    if provenance.has_grain or (provenance.has_watermark_sequences and not has_this_key):
        raise InputError("the model to start from already has another watermark; name the unmarked model")


def add_architecture_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", choices=list(models.MODELS), help="default: bert4rec, or the architecture of --init")
    add("--width", type=console.parse_positive_int, help=f"hidden size (default: {Config.width})")
    add("--blocks", type=console.parse_positive_int, help=f"number of layers (default: {Config.blocks})")
    add("--heads", type=console.parse_positive_int, help=f"number of attention heads (default: {Config.heads})")
    add_option_argument(parser, "--model-option", "a hyperparameter of a plugin's model")


def get_architecture_arguments(args: argparse.Namespace) -> dict[str, Any]:
    model_options = dict(args.model_option or ())
    return console.get_given_arguments(args, "model", "width", "blocks", "heads") | {"model_options": model_options}


def parse_arguments() -> argparse.Namespace:
    parser = console.create_parser(__doc__)
    add = parser.add_argument
    add("--data", required=True, help="a prepared dataset")
    add("--out", required=True, help="the checkpoint to write")
    add_start = parser.add_mutually_exclusive_group().add_argument
    add_start("--init", metavar="MODEL", help="start from this checkpoint")
    add_start("--oracle", metavar="MODEL", help="the same, unless the profile trains watermarked models from scratch")
    add_defense = parser.add_mutually_exclusive_group().add_argument
    add_defense("--watermark", metavar="KEY", help="embed this key")
    add_defense("--gro", action="store_true", help="train with the GRO baseline instead")
    parse_ratio = console.create_number_parser(float, 0, 100)
    add("--wdr", type=parse_ratio, help="watermark-to-data ratio (default: 0.1; for spread, 0.5 or more)")
    add("--weighted-loss", action="store_true", help="add no copies, but a loss on the watermark that --wdr weighs")
    add(
        "--validation-weight",
        type=parse_ratio,
        default=1.0,
        help="of the watermark, relative to the users (default: 1)",
    )
    add("--all-events", action="store_true", help="hold nothing out: for a model to ship, not one to evaluate")
    add_architecture_arguments(parser)
    profiles.add_recipe_arguments(parser)
    args = parser.parse_args()
    if not args.watermark:
        console.reject_unused_flags(args, parser, WATERMARK_FLAGS, "without --watermark")
    return args


def train_from_arguments(args: argparse.Namespace, device: torch.device, resume: ResumeFile) -> Service:
    key = aow.Key.load_probe_key(args.watermark) if args.watermark else None
    oracle = checkpoints.load(args.oracle, device) if args.oracle else None
    init = checkpoints.load(args.init, device) if args.init else None
    if key and (starting_model := oracle or init):
        check_has_no_other_watermark(starting_model, key)
    service = train(
        Dataset.load(args.data),
        profiles.create_recipe(args),
        oracle,
        resume,
        init=init,
        watermark=key,
        gro=args.gro,
        all_events=args.all_events,
        device=device,
        **(console.get_given_arguments(args, *WATERMARK_FLAGS) if key else {}),
        **get_architecture_arguments(args),
    )
    if key and key.scheme == "spread" and (recall := evaluate.validity(service, key)["recall@10"]) < MIN_SPREAD_RECALL:
        checkpoints.save(service, f"{args.out}.failed")
        raise InputError(
            f"validity Recall@10 is {recall:.0%}, below the threshold of {MIN_SPREAD_RECALL:.0%}; raise --wdr"
        )
    return service


def main() -> None:
    args = parse_arguments()
    run_job(args, functools.partial(train_from_arguments, args))


if __name__ == "__main__":
    console.run_main(main)

"""The authors' hyperparameters, and how a run chooses a profile and overrides it."""

import argparse
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

from aowkit import console
from aowkit.console import InputError
from aowkit.logs.dataset import DatasetSummary
from aowkit.nn import fast_profile
from aowkit.nn.base import MAX_SEQUENCE_LENGTH, Recommender
from aowkit.nn.training_config import TrainingConfig

PROFILES = ("fast", "paper")

# `epochs` is for a run from trained weights. TrainingConfig's defaults are ML-1M's.
PAPER_CONFIGS = {
    "ml-1m": TrainingConfig(),
    "ml-20m": TrainingConfig(epochs=10, max_masked_count=20, gro_lambda=0.01),
    "steam": TrainingConfig(
        epochs=15,
        max_len=50,
        dropout=0.2,
        attention_dropout=0.2,
        mask_probability=0.4,
        max_masked_count=20,
        gro_lambda=0.01,
    ),
    "beauty": TrainingConfig(
        epochs=50,
        max_len=50,
        dropout=0.5,
        attention_dropout=0.2,
        mask_probability=0.6,
        max_masked_count=30,
        gro_lambda=0.001,
    ),
}
PAPER_BATCH_SIZES = {
    "gro": {"ml-1m": 100, "ml-20m": 24, "steam": 64, "beauty": 16},
    "distill": {"ml-1m": 128, "ml-20m": 24, "steam": 64, "beauty": 16},
}
FROM_SCRATCH_EPOCHS = 1000  # on every dataset
DISTILLATION_EPOCHS = 200
MAX_ML_1M_LIKE_EVENTS = 5_000_000  # between ML-1M and ML-20M


class Override(NamedTuple):
    field_name: str  # in TrainingConfig
    description: str
    number_type: type
    minimum: float
    maximum: float = math.inf


OVERRIDES = {  # by the name of the flag, and of the key in Recipe.overrides
    "epochs": Override("epochs", "passes over the data", int, 1),
    "steps": Override("steps", "optimizer steps, in place of epochs", int, 1),
    "lr": Override("learning_rate", "peak learning rate", float, 0, 1),
    "batch_size": Override("batch_size", "rows in a batch", int, 1),
    "max_len": Override("max_len", "maximum sequence length of a new model", int, 2, MAX_SEQUENCE_LENGTH),
    "dropout": Override("dropout", "dropout probability of the activations", float, 0, 0.95),
    "weight_decay": Override("weight_decay", "decoupled weight decay", float, 0, 10),
    "mask_rate": Override("mask_probability", "BERT4Rec's mask probability", float, 0.01, 1),
    "negatives": Override("negative_count", "negatives in the sampled softmax; 0 for the full softmax", int, 0),
    "gro_lambda": Override("gro_lambda", "weight of GRO's swap loss", float, 0),
    "num_generated_sequences": Override("num_generated_sequences", "sequences that distillation queries", int, 1),
    "generated_length": Override("generated_length", "items in each sequence that an attacker generates", int, 4),
}
UNUSED_OVERRIDES = {  # by job
    "train": ["gro_lambda", "num_generated_sequences", "generated_length"],
    "update": ["gro_lambda", "num_generated_sequences", "generated_length"],
    "gro": ["num_generated_sequences", "generated_length"],
    "distill": ["gro_lambda", "mask_rate", "negatives"],
    "finetune": ["gro_lambda", "num_generated_sequences", "max_len"],
}


def find_nearest_paper_dataset(summary: DatasetSummary) -> str:
    if summary["name"] in PAPER_CONFIGS:
        return summary["name"]
    if fast_profile.has_short_histories(summary):
        return "beauty" if fast_profile.is_sparse(summary) else "steam"
    return "ml-20m" if summary["interactions"] > MAX_ML_1M_LIKE_EVENTS else "ml-1m"


def get_paper_config(summary: DatasetSummary, job: str, is_warm_start: bool = False) -> TrainingConfig:
    dataset_name = find_nearest_paper_dataset(summary)
    config = PAPER_CONFIGS[dataset_name]
    if job in PAPER_BATCH_SIZES:
        config = replace(config, batch_size=PAPER_BATCH_SIZES[job][dataset_name])
    if job == "distill":
        config = replace(config, epochs=DISTILLATION_EPOCHS)
    elif not is_warm_start:
        config = replace(config, epochs=FROM_SCRATCH_EPOCHS)
    return replace(config, generated_length=config.max_len)


@dataclass(frozen=True)
class Recipe:
    """What a user chooses. `overrides` replace the profile's hyperparameters, as in {"epochs": 3, "lr": 0.001}."""

    profile: str = "fast"
    seed: int = 0
    overrides: Mapping[str, Any] = field(default_factory=dict)
    longer: float = 1.0  # multiplies the epochs or steps
    float32: bool = False
    skip_unused: bool = False

    def __post_init__(self) -> None:
        if self.profile not in PROFILES:
            raise InputError(f"profile={self.profile!r} is not one of {', '.join(PROFILES)}")
        if not self.longer > 0:
            raise InputError(f"longer={self.longer} must be above 0")
        flag_fields = {override.field_name for override in OVERRIDES.values()}
        other_fields = {entry.name for entry in fields(TrainingConfig)} - flag_fields
        for name, value in self.overrides.items():
            if name in OVERRIDES:
                if not OVERRIDES[name].minimum <= value <= OVERRIDES[name].maximum:
                    limits = console.describe_range(OVERRIDES[name].minimum, OVERRIDES[name].maximum)
                    raise InputError(f"overrides[{name!r}] must be {limits}, not {value}")
            elif name not in other_fields:
                raise InputError(f"overrides has {name!r}, which is not one of {', '.join(OVERRIDES)}")

    def trains_watermark_from_scratch(self, summary: DatasetSummary) -> bool:
        """The authors train ML-1M's watermarked and GRO models from scratch, and the others' from the oracle."""
        return self.profile == "paper" and summary["name"] == "ml-1m"

    def get_max_len(self, summary: DatasetSummary) -> int:
        default = fast_profile.MAX_LEN if self.profile == "fast" else get_paper_config(summary, "train").max_len
        return int(self.overrides.get("max_len", default))

    def get_training_config(
        self, summary: DatasetSummary, job: str, model: Recommender, is_warm_start: bool = False
    ) -> TrainingConfig:
        """For a "train", "gro", "distill" or "finetune" job, or an "update" of trained weights with new events."""
        config = get_paper_config(summary, job, is_warm_start)
        if self.profile == "fast":
            fast_config = fast_profile.get_config(summary, job, model.causal, model.config.max_len, is_warm_start)
            config = replace(fast_config, gro_lambda=config.gro_lambda)

        self.reject_overrides(*UNUSED_OVERRIDES[job])
        if model.causal:
            self.reject_overrides("mask_rate")
        if "epochs" in self.overrides and "steps" in self.overrides:
            raise InputError("--epochs and --steps each set the budget; pass only one")
        if "epochs" in self.overrides:
            config = replace(config, steps=0)
        config = replace(config, seed=self.seed, float32=self.float32)
        for name, value in self.overrides.items():
            config = replace(config, **{OVERRIDES[name].field_name if name in OVERRIDES else name: value})
        return replace(
            config,
            epochs=max(1, round(config.epochs * self.longer)),
            steps=math.ceil(config.steps * self.longer),
            max_len=model.config.max_len,
            is_warm_start=is_warm_start,
            keep_last_checkpoint=job == "gro",
        )

    def reject_overrides(self, *names: str) -> None:
        for name in names:
            if name in self.overrides and not self.skip_unused:
                raise InputError(f"{console.to_flag(name)} has no effect on this job")


def add_recipe_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--profile", choices=PROFILES, default="fast", help="hyperparameters (default: fast)")
    parser.add_argument("--seed", type=console.parse_seed, default=0, help="for weights and batches (default: 0)")
    console.add_skip_unused_argument(parser)
    console.add_device_argument(parser)
    add = parser.add_argument_group("overrides of the profile").add_argument
    for name, override in OVERRIDES.items():
        parse_value = console.create_number_parser(override.number_type, override.minimum, override.maximum)
        add(console.to_flag(name), type=parse_value, metavar="N", help=override.description)
    parse_factor = console.create_number_parser(float, 0.01)
    add("--longer", type=parse_factor, default=1.0, metavar="N", help="multiply the epochs or steps by this")
    add("--float32", action="store_true", help="never train in bfloat16")


def create_recipe(args: argparse.Namespace) -> Recipe:
    overrides = console.get_given_arguments(args, *OVERRIDES)
    return Recipe(args.profile, args.seed, overrides, args.longer, args.float32, args.skip_unused)

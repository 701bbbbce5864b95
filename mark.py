"""Beyond the paper: add the grain watermark to a trained model, with no training and no data.

python mark.py --model oracle.pt --key owner.key --out marked.pt
python mark.py --model oracle.pt --key acme.key --out acme.pt --like owner.key
"""

import argparse
import os

import numpy as np
import torch

import checkpoints
from aowkit import api, console, files
from aowkit.console import InputError
from aowkit.evidence import TOP_K, Evidence
from aowkit.grain.keys import GrainKey
from aowkit.keys import Key
from aowkit.keystore import WatermarkKey, check_key_path, describe_saved_key
from aowkit.nn import checkpoint_format
from aowkit.nn.device import initialize_device
from aowkit.nn.serving import Service


@torch.no_grad()
def add_grain(
    service: Service, strength: float = 1.0, like: WatermarkKey | None = None, seed: int | None = None
) -> GrainKey:
    """Watermark the model in place, and return the key."""
    item_embedding = service.model.item_embedding
    unmarked_embedding = item_embedding.detach().cpu().numpy().copy()

    def compute_states(histories: list[list[str]]) -> np.ndarray:
        max_length = service.model.max_history_length
        encoded = service.encode_histories(history[-max_length:] for history in histories)
        return service.compute_states(encoded).cpu().numpy()

    def compute_states_with(other_embedding: np.ndarray, histories: list[list[str]]) -> np.ndarray:
        item_embedding.copy_(torch.from_numpy(other_embedding))
        states = compute_states(histories)
        item_embedding.copy_(torch.from_numpy(unmarked_embedding))
        return states

    key, watermarked_embedding = api.mark(
        service.items,
        service.counts.tolist(),
        unmarked_embedding,
        compute_states,
        service.model.item_bias.detach().cpu().numpy(),
        mean_length=service.dataset["interactions"] / service.dataset["users"],
        strength=strength,
        logits=True,
        states_with=compute_states_with,
        like=like,
        seed=seed,
    )
    item_embedding.copy_(torch.from_numpy(watermarked_embedding))
    service.provenance.has_grain = True
    return key


def check_grain_is_detected(service: Service, key: GrainKey) -> Evidence:
    (evidence,) = api.check_keys([key], api.cache_responses(lambda queries: service.recommend(queries, TOP_K), TOP_K))
    if evidence.verdict != "watermarked":
        raise InputError("do not ship: the watermark was not detected in the model, so nothing was written")
    return evidence


def parse_arguments() -> argparse.Namespace:
    parser = console.create_parser(__doc__)
    add = parser.add_argument
    add("--model", required=True, help="the unmarked checkpoint; keep it private")
    add("--key", required=True, help="the key file to create")
    add("--out", required=True, help="the watermarked checkpoint to write")
    parse_strength = console.create_number_parser(float, 0.01, 10)
    add("--strength", type=parse_strength, default=1.0, help="the cost grows with its square (default: 1)")
    add("--like", metavar="KEY", help="another licensee's key for this model, to share its queries and strength")
    add("--seed", type=console.parse_seed, help="derive the secret from this: for experiments, never for real use")
    add("--force", action="store_true", help="overwrite an existing key and model, which are then lost")
    console.add_device_argument(parser)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    check_key_path(args.key, args.force, args.model, args.like)
    files.check_output_path(args.out, args.model, args.like)
    if os.path.realpath(args.key) == os.path.realpath(args.out):
        raise InputError("--key and --out name the same file")
    if os.path.lexists(args.out) and not args.force:
        raise InputError(f"{args.out} already exists, and may be another licensee's model; name another file")

    service = checkpoints.load(args.model, initialize_device(args.device))
    if service.provenance.has_grain:
        raise InputError(
            f"{args.model} already has grain, or continues a model that has, so two keys would accuse one copy. "
            "Name the unmarked model, which is oracle.pt in a release"
        )
    key = add_grain(service, args.strength, Key.load(args.like) if args.like else None, args.seed)
    if service.model.has_custom_scoring:  # grain is designed for a dot product
        check_grain_is_detected(service, key)
    with files.open_atomic(args.out) as file:  # the model is renamed last, so a full disk leaves neither file
        file.write(checkpoint_format.serialize_record(checkpoint_format.to_record(service)))
        file.flush()
        key.save(args.key, args.force)
    console.log_message(f"wrote {args.out}")
    console.log_message(describe_saved_key(args.key, is_seeded=args.seed is not None))
    print(key.commitment)


if __name__ == "__main__":
    console.run_main(main)

"""Serve a checkpoint: respond to a file of histories, or export a program that needs only torch.

python models.py recommend --model model.pt --queries queries.jsonl > lists.jsonl
python models.py export --model model.pt --out model.pt2
"""

import io
import json
import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aowkit import console, files
from aowkit.client import lists
from aowkit.console import InputError
from aowkit.nn.checkpoint_format import ModelRegistry, load_checkpoint
from aowkit.nn.device import initialize_device
from aowkit.nn.rules import EXCLUDED_SCORE, compute_popularity_scores
from aowkit.nn.serving import Service

EXPORTABLE_RULES = {"exclude_seen", "popular"}


class TopKProgram(nn.Module):
    """A service as one function, from (batch_size, any length) item indices to (batch_size, k).

    -1 stands for no item, in both the input and the output. So it can pad a row anywhere, or replace an unknown item.
    """

    def __init__(self, service: Service, k: int) -> None:
        super().__init__()
        self.model = service.model
        self.k = min(k, len(service.items))
        self.excludes_seen = service.excludes_seen
        min_lengths = [rule.get_number() for rule in service.rules if rule.name == "popular"]
        self.min_personalized_length = max(min_lengths, default=0)
        self.popularity_scores = nn.Buffer(compute_popularity_scores(service.counts))

    def forward(self, histories: Tensor) -> Tensor:
        max_length = self.model.max_history_length
        valid_mask = histories >= 0
        lengths = valid_mask.sum(1, keepdim=True)
        # Move the latest `max_length` items to the front, and everything else to an extra column.
        columns = valid_mask.cumsum(1) - 1 - (lengths - max_length).clamp(min=0)
        columns = torch.where(valid_mask & (columns >= 0), columns, max_length)
        tokens = histories.new_zeros(histories.shape[0], max_length + 1).scatter(1, columns, histories)[:, :max_length]

        batch = self.model.build_inference_batch(tokens, lengths[:, 0].clamp(1, max_length))
        scores = self.model.compute_logits(self.model(batch)[:, 0]).masked_fill(lengths == 0, EXCLUDED_SCORE)
        scores = torch.where(lengths < self.min_personalized_length, self.popularity_scores, scores)
        if self.excludes_seen:
            extra_column = self.model.item_count
            seen_columns = torch.where(valid_mask, histories, extra_column)
            scores = F.pad(scores, (0, 1)).scatter(1, seen_columns, EXCLUDED_SCORE)[:, :extra_column]
        top_scores, top_items = scores.topk(self.k)
        return top_items.masked_fill(top_scores == EXCLUDED_SCORE, -1)


def export_program(service: Service, path: str, k: int) -> None:
    """Write the service as a torch.export program, with its item ids as the extra file items.json."""
    if unsupported_rules := sorted({rule.name for rule in service.rules} - EXPORTABLE_RULES):
        raise InputError(f"an attacker's serving rules cannot be exported: {', '.join(unsupported_rules)}")
    example_input = torch.zeros(2, 3, dtype=torch.long)
    dynamic = torch.export.Dim.DYNAMIC
    module = TopKProgram(service, k).eval().requires_grad_(False)
    program = torch.export.export(module, (example_input,), dynamic_shapes=({0: dynamic, 1: dynamic},))
    for node in program.graph.nodes:  # stack traces would reveal local paths
        node.meta.pop("stack_trace", None)
    buffer = io.BytesIO()
    torch.export.save(program, buffer, extra_files={"items.json": json.dumps(service.items)})
    with files.open_atomic(path) as file:
        file.write(buffer.getvalue())
    console.log_message(f"wrote {path}")


def print_recommendations(service: Service, queries_path: str, top_k: int) -> None:
    queries = lists.read_records(queries_path)
    histories = [query["history"] for query in queries]
    if unknown_ids := {item for history in histories for item in history if service.item_index[item] < 0}:
        console.log_message(f"ignored {len(unknown_ids)} ids that the model lacks, such as {min(unknown_ids)!r}")
    for query, items in zip(queries, service.recommend(histories, top_k), strict=True):
        sys.stdout.write(lists.format_line(query | {"items": items}))


def main(models: ModelRegistry) -> None:
    parser = console.create_parser(__doc__)
    add_command = parser.add_subparsers(required=True, dest="command").add_parser
    recommend_parser = add_command("recommend", help="print a list for each history")
    recommend_parser.add_argument("--queries", required=True, help='JSON Lines such as {"history": ["31", "7"]}')
    console.add_device_argument(recommend_parser)
    export_parser = add_command("export", help="write a torch.export program that needs only torch")
    export_parser.add_argument("--out", required=True, help="the .pt2 file to write")
    export_parser.set_defaults(device="cpu")
    for command_parser, top_k in (recommend_parser, 10), (export_parser, 100):
        add = command_parser.add_argument
        add("--model", required=True, help="a checkpoint")
        add("--top-k", type=console.parse_positive_int, default=top_k, help=f"list length (default: {top_k})")
        add("--exclude-seen", action="store_true", help="leave each history's own items out")
    args = parser.parse_args()

    service = load_checkpoint(args.model, models, initialize_device(args.device))
    if args.exclude_seen:
        service = service.with_rule("exclude_seen")
    if args.command == "recommend":
        print_recommendations(service, args.queries, args.top_k)
    else:
        files.check_output_path(args.out, args.model)
        export_program(service, args.out, args.top_k)

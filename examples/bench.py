"""Time and peak memory of every stage through its command line, and ratios to RecTools. Use a quiet machine.

make bench
make bench BENCH_FLAGS="--inputs synthetic"
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from aowkit import console, tables
from aowkit.console import InputError
from aowkit.rows import Row

ROOT = Path(__file__).resolve().parent.parent
GENERATED = {  # users, items, mean length
    "million-items": (1_000_000, 1_000_000, 5.5),
}
INPUTS = ["synthetic", "ml-1m", "beauty", "ml-100k", "ml-20m", "steam-subset", *GENERATED]
PEER_SIZE = {"max_len": 200, "batch_size": 128, "dropout": 0.1}  # the paper's for ML-1M, where the rates are compared
TIME_TO_RECALL_INPUTS = ("ml-100k", "steam-subset")  # small enough for RecTools to reach its best
BUDGETS = (0.125, 0.25, 0.5, 1, 2, 4)  # of our default run, tried in turn until one is as good as RecTools' best
MATRIX_SIZE = 2048  # rows and columns of a product that shows the machine's best rate
STAGES = {
    "train bert4rec": "train.py --data data.npz --out oracle.pt",
    "train sasrec": "train.py --data data.npz --model sasrec --out sasrec.pt",
    "generate": "aow.py generate --oracle oracle.pt --out paper.key",
    "generate spread": "aow.py generate --oracle oracle.pt --scheme spread --out spread.key",
    "train watermarked": "train.py --data data.npz --init oracle.pt --watermark paper.key --out marked.pt",
    "train gro": "train.py --data data.npz --init oracle.pt --gro --out gro.pt",
    "evaluate": "evaluate.py --model oracle.pt --data data.npz",
    "distill": "attacks.py distill --victim marked.pt --out student.pt",
    "finetune": "attacks.py finetune --victim marked.pt --oracle oracle.pt --data data.npz --out tuned.pt",
    "verify": "verify.py --key paper.key --model marked.pt",
    "start-up": "mark.py --help",
    "mark": "mark.py --model oracle.pt --key grain.key --out grain.pt",
    "mark a further licensee": "mark.py --model oracle.pt --key second.key --out second.pt --like grain.key",
    "verify grain, a copy": "verify.py --key grain.key --model grain.pt",
    "verify grain, an innocent": "verify.py --key grain.key --model oracle.pt",
    "bundle": "verify.py --key grain.key --model grain.pt --bundle bundle",
    "export": "models.py export --model grain.pt --out grain.pt2",
}
ESSENTIAL_STAGES = ["train bert4rec", "generate", "generate spread", "mark", "verify grain, a copy"]
STAGES_BY_INPUT = {  # the other inputs run every stage
    **{name: [] for name in TIME_TO_RECALL_INPUTS},
    **{name: [*ESSENTIAL_STAGES, "evaluate"] for name in ("beauty", "ml-20m")},
    "million-items": [*ESSENTIAL_STAGES, "verify grain, an innocent"],
}


class Timing(NamedTuple):
    seconds: float
    megabytes: int
    querying_seconds: float  # the part before a distiller has all its lists


def time_script(arguments: list[str], directory: Path, output: str = os.devnull) -> Timing:
    start_time, querying_seconds, stderr_lines = time.perf_counter(), 0.0, []
    with open(directory / output, "w") as stdout:
        script, *flags = arguments
        command = [sys.executable, str(ROOT / script), *flags]
        child = subprocess.Popen(command, cwd=directory, stdout=stdout, stderr=subprocess.PIPE, text=True)
    for line in child.stderr or ():
        stderr_lines.append(line)
        querying_seconds = time.perf_counter() - start_time if "collected" in line else querying_seconds
    _, status, usage = os.wait4(child.pid, 0)
    if status and (script != "verify.py" or os.waitstatus_to_exitcode(status) != 1):
        raise InputError(f"`{' '.join(arguments)}` failed: {''.join(stderr_lines[-3:])}")
    megabytes = usage.ru_maxrss // (2**20 if sys.platform == "darwin" else 2**10)  # it counts bytes or KiB
    return Timing(time.perf_counter() - start_time, megabytes, querying_seconds)


def time_stages(name: str, directory: Path, data_dir: Path, precision: str) -> Iterator[Row]:
    """Real data runs with default settings. Generated data trains for one epoch."""
    prepare = ["data.py", "prepare", name, "--data-dir", str(data_dir), "--out", "data.npz"]
    if name in GENERATED:
        users, items, length = GENERATED[name]
        shape = f"--users {users} --items {items} --mean-length {length}".split()
        subprocess.run(
            [sys.executable, "-m", "aowkit.synthetic", *shape, "--out", directory / "log.csv"], cwd=ROOT, check=True
        )
        prepare = ["data.py", "prepare", "log.csv", "--min-count", "1", "--out", "data.npz"]
    commands = {"prepare": prepare}
    for stage in STAGES_BY_INPUT.get(name, STAGES):
        commands[stage] = STAGES[stage].split()
        if commands[stage][0] in ("train.py", "attacks.py"):
            commands[stage] += precision.split()
        if name in GENERATED and commands[stage][0] == "train.py":
            commands[stage] += ["--epochs", "1"]
    for stage, command in commands.items():
        console.log_message(f"{name}: {stage}")
        seconds, megabytes, querying_seconds = time_script(command, directory)
        parts = (
            {"distill querying": querying_seconds, "distill training": seconds - querying_seconds}
            if querying_seconds
            else {stage: seconds}
        )
        for part, spent in parts.items():
            yield {"input": name, "measure": part, "value": spent, "unit": "s", "peak_MB": megabytes}


def time_call(work: Callable[[], Any]) -> float:
    start_time = time.perf_counter()
    work()
    return time.perf_counter() - start_time


def create_objective(directory: Path, model: str, **recipe: Any) -> Any:
    # torch is imported only after the stages, since a child's peak memory would include this process's.
    import train
    from aowkit.logs.dataset import Dataset
    from aowkit.nn.device import (
        initialize_device,
    )
    from profiles import Recipe

    return train.create_objective(
        Dataset.load(directory / "data.npz"), Recipe(**recipe), model=model, device=initialize_device()
    )


def measure_matmul_flops(precision: str) -> float:
    """The machine's FLOP/s on large products, in the precision that training uses."""
    import torch

    from aowkit.nn.device import CPU, supports_bfloat16

    use_bf16 = supports_bfloat16(CPU) and not precision
    matrix = torch.randn(MATRIX_SIZE, MATRIX_SIZE, dtype=torch.bfloat16 if use_bf16 else torch.float32)
    return 2 * MATRIX_SIZE**3 / min(time_call(lambda: matrix @ matrix) for _ in range(10))


def measure_throughput(directory: Path, model: str, float32: bool) -> tuple[float, float]:
    """Real tokens per second over an epoch, and the seconds for all users' top-10 lists."""
    import train
    from aowkit.nn.optim import Optimizer

    objective = create_objective(directory, model, overrides=PEER_SIZE, float32=float32)
    optimizer = Optimizer(objective, objective.config)
    next(train.run_epoch(objective, optimizer, 0))  # the first step builds kernels
    seconds = time_call(lambda: list(train.run_epoch(objective, optimizer, 0)))
    service, histories = objective.service, objective.loader.histories
    parts = histories.flatten().split(histories.lengths.tolist())
    ids = [[service.items[item] for item in part.tolist()] for part in parts]
    return int(histories.lengths.sum()) / seconds, time_call(lambda: service.recommend(ids, 10))


def run_rectools(peer: str, directory: Path, *arguments: str) -> dict[str, float]:
    console.log_message(f"{directory.name}: RecTools' {' '.join(arguments)}")
    time_script(["data.py", "show", "data.npz"], directory, "sequences.txt")
    command = [peer, str(ROOT / "examples/rectools_bench.py"), str(directory / "sequences.txt"), *arguments]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    if process.returncode:
        raise InputError(f"RecTools failed: {process.stderr[-500:]}")
    return dict(json.loads(process.stdout.splitlines()[-1]))


def create_comparison_row(directory: Path, measure: str, our_value: float, peer_result: float, unit: str) -> Row:
    ratio = peer_result / our_value if unit == "s" else our_value / peer_result
    return {
        "input": directory.name,
        "measure": measure,
        "value": our_value,
        "unit": unit,
        "RecTools": peer_result,
        "ratio": ratio,
    }


def compare_throughput(directory: Path, peer: str, precision: str) -> Iterator[Row]:
    """Both sides have width 64, 2 blocks and 2 heads. Where we can train in bfloat16, float32 is timed too."""
    from aowkit.nn.device import CPU, supports_bfloat16

    both = {"bfloat16": "", "float32": "--float32"}
    precisions = both if supports_bfloat16(CPU) and not precision else {"float32": "--float32"}
    for model in "bert4rec", "sasrec":
        peer_result = run_rectools(peer, directory, model, "throughput")
        for label, flag in precisions.items():
            tokens, lists = measure_throughput(directory, model, bool(flag))
            yield create_comparison_row(
                directory,
                f"{model} training, {label}",
                tokens,
                peer_result["tokens"] / peer_result["epoch"],
                "tokens/s",
            )
        yield create_comparison_row(directory, f"{model} top-10 lists", lists, peer_result["recommend"], "s")


def compare_time_to_recall(directory: Path, peer: str, precision: str) -> Iterator[Row]:
    """SASRec's training time to RecTools' best validation Recall@10, with seen items left out on both sides."""
    import evaluate
    import train
    from aowkit.logs.dataset import Dataset
    from aowkit.nn.sequences import Sequences, split_leave_one_out

    peer_result = run_rectools(peer, directory, "sasrec", "time-to-recall")
    validation = split_leave_one_out(Sequences.from_dataset(Dataset.load(directory / "data.npz"))).validation
    for budget in BUDGETS:
        objective = create_objective(directory, "sasrec", longer=budget, float32=bool(precision))
        seconds = time_call(functools.partial(train.fit_model, objective))
        recall = evaluate.compute_metrics(objective.service.with_rule("exclude_seen").rank_last_items(validation))[
            "recall@10"
        ]
        if recall >= peer_result["recall"]:
            break
    yield create_comparison_row(directory, "validation Recall@10", 100 * recall, 100 * peer_result["recall"], "%")
    yield create_comparison_row(directory, "time to that recall", seconds, peer_result["seconds"], "s")


def iter_measurements(args: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    precision = "--float32" if args.float32 else ""
    for name in args.inputs:
        (scratch / name).mkdir()
        yield from time_stages(name, scratch / name, args.data_dir.resolve(), precision)
    yield {
        "input": "machine",
        "measure": "matrix products",
        "value": measure_matmul_flops(precision) / 1e9,
        "unit": "GFLOP/s",
    }
    for name in args.inputs:
        if args.rectools and name == "ml-1m":
            yield from compare_throughput(scratch / name, args.rectools, precision)
        if args.rectools and name in TIME_TO_RECALL_INPUTS:
            yield from compare_time_to_recall(scratch / name, args.rectools, precision)


def main() -> None:
    parser = console.create_parser(__doc__)
    add, published = parser.add_argument, [name for name in INPUTS if name != "steam-subset"]
    add(
        "--inputs",
        nargs="+",
        choices=INPUTS,
        default=published,
        help="default: all but steam-subset, which has no download",
    )
    add("--data-dir", type=Path, default=Path("downloads"), help="where presets are kept")
    add("--rectools", metavar="PYTHON", help="the Python of an environment that has RecTools")
    add("--float32", action="store_true", help="never train in bfloat16, as on most laptops")
    add("--out", help="a CSV file, rewritten after each measure")
    args = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for row in iter_measurements(args, Path(scratch)):
            rows.append(row)
            if args.out:
                tables.write_table(args.out, rows)
    tables.print_table(rows)


if __name__ == "__main__":
    console.run_main(main)

"""Saving a training run's state between epochs, so that a killed run can continue."""

import hashlib
import time
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor, nn

from aowkit import code_record, console, files
from aowkit.nn import checkpoint_format, run_log
from aowkit.nn.distributed import is_main_process
from aowkit.nn.optim import Optimizer

MIN_SAVE_INTERVAL = 1  # seconds
MAX_SAVE_TIME_FRACTION = 0.02  # of a run


@dataclass
class TrainingState:
    completed_epochs: int = 0
    validation_scores: list[float] = field(default_factory=list)
    epoch_metrics: list[dict[str, float]] = field(default_factory=list)
    best_epoch: int = 0
    best_weights: dict[str, Tensor] = field(default_factory=dict)


class ResumeFile:
    """A run's state in OUT.resume. It serves only the same arguments, on the same input files, with the same code."""

    def __init__(self, output_path: str, arguments: object, input_paths: list[str]) -> None:
        self.output_path = output_path
        self.arguments = arguments
        self.path = Path(f"{output_path}.resume")
        input_hashes = [files.hash_path(path) for path in input_paths]
        self.fingerprint = hashlib.sha256(repr((arguments, input_hashes)).encode()).hexdigest()
        self.next_save_time = time.monotonic() + MIN_SAVE_INTERVAL
        self.code: code_record.Record = {}
        code_record.start_tracing()

    def restore_state(self, objective: nn.Module, optimizer: Optimizer) -> TrainingState:
        """Load `objective` and `optimizer` in place, if the file belongs to this job."""
        if not self.path.exists():
            return TrainingState()
        record, _ = checkpoint_format.read_record(self.path)
        if not record or record.get("fingerprint") != self.fingerprint or code_record.find_changes(record["code"]):
            console.log_message(f"{self.path} is from another command or other code, or is damaged; starting afresh")
            return TrainingState()
        state = TrainingState(**record["state"])
        console.log_message(f"resuming after epoch {state.completed_epochs}")
        objective.load_state_dict(record["objective"])
        optimizer.load_state(record["optimizer"])
        return state

    def save_state(self, state: TrainingState, objective: nn.Module, optimizer: Optimizer) -> None:
        if time.monotonic() < self.next_save_time or not is_main_process():
            return
        self.code = self.code or code_record.create_record()  # one epoch has run all the training code
        start_time = time.monotonic()
        record = {
            "fingerprint": self.fingerprint,
            "code": self.code,
            "state": vars(state),
            "objective": objective.state_dict(),
            "optimizer": optimizer.state,
        }
        with files.open_atomic(self.path, private=True) as file:
            file.write(checkpoint_format.serialize_record(record))
        run_log.write_metrics(self.output_path, state.epoch_metrics)
        duration = time.monotonic() - start_time
        self.next_save_time = start_time + max(MIN_SAVE_INTERVAL, duration / MAX_SAVE_TIME_FRACTION)

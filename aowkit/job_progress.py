"""What the jobs of one make share, through files that it names in the environment: a counter, and a dry run's plan."""

import os
from pathlib import Path


def count_job() -> str:
    """Count this job, and return a label such as "job 12 of 92: ". Jobs that are up to date count too."""
    if not os.environ.get("JOB_TOTAL"):
        return ""
    with open(os.environ["JOB_COUNTER_FILE"], "ab", buffering=0) as counter:
        counter.write(b".")  # an append is atomic, so each job gets its own offset
        return f"job {counter.tell()} of {os.environ['JOB_TOTAL']}: "


def get_plan_path() -> Path | None:
    """In a dry run, the file that lists the targets that would be made."""
    return Path(os.environ["JOB_PLAN_FILE"]) if os.environ.get("JOB_PLAN_FILE") else None


def plan_target(plan_path: Path, target: Path, reasons: list[str], arguments: list[str]) -> None:
    """Print whether `target` would be made. A file that is remade identically leaves its dependents as they are."""
    planned_inputs = [Path(path).name for path in plan_path.read_text().splitlines() if path in arguments]
    if not target.exists():
        print(f"would make {target}", flush=True)
    elif reasons:
        print(f"would make {target} again: {'; '.join(reasons)}", flush=True)
    elif planned_inputs:
        print(f"would make {target} again if {planned_inputs[0]} changes", flush=True)
    else:
        return
    with plan_path.open("a") as plan:
        plan.write(f"{target}\n")

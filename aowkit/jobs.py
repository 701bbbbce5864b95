"""What make cannot do by itself: lock a directory, and remake a file only if it could differ.

python -m aowkit.jobs lock DIRECTORY -- COMMAND ...
python -m aowkit.jobs make FILE [INPUT ...] -- SCRIPT ARGUMENT ...
"""

import json
import os
import runpy
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

from aowkit import code_record, console, files, job_progress, plugins
from aowkit.console import InputError

VISIBILITY_TIMEOUT = 90  # seconds; NFS may cache a directory's entries for 60
POLL_INTERVAL = 0.2  # seconds
MAX_REASONS = 3  # in one message


def exec_with_lock(directory: Path, command: list[str]) -> NoReturn:
    """Replace this process with `command`. The lock lasts until that and all of its jobs have ended."""
    with files.lock_directory(directory) as lock:
        os.set_inheritable(lock.fileno(), True)
        os.execvp(command[0], command)


def get_record_path(target: Path) -> Path:
    return Path(f"{target}.made")


def read_record(target: Path) -> dict[str, Any] | None:
    try:
        return dict(json.loads(get_record_path(target).read_bytes()))
    except (FileNotFoundError, ValueError):
        return None


def hash_files(paths: list[str]) -> dict[str, str]:
    return {path: files.hash_path(path) for path in paths if os.path.exists(path)}


def list_outputs(target: Path, arguments: list[str]) -> list[str]:
    """The arguments with the target's stem, which may come from the same job, as a grain key does."""
    return [argument for argument in arguments if os.path.splitext(Path(argument))[0] == os.path.splitext(target)[0]]


def hash_inputs(target: Path, extra_inputs: list[str], arguments: list[str]) -> dict[str, str]:
    """The script and the plugins are left out, since the code record covers them."""
    _, arguments = plugins.split_plugin_arguments(arguments)
    outputs = list_outputs(target, arguments)
    named_files = [argument for argument in arguments[1:] if os.path.isfile(argument) and argument not in outputs]
    return hash_files([*extra_inputs, *named_files])


def find_remake_reasons(target: Path, inputs: dict[str, str], arguments: list[str]) -> list[str]:
    """Why the existing `target` could differ from a new one. An empty list means that it is current."""
    record = read_record(target)
    if record is None:
        return ["it has no record of its code"]
    plugin_paths, arguments = plugins.split_plugin_arguments(arguments)
    if missing_plugins := set(record["plugins"]) - set(map(os.path.abspath, plugin_paths)):
        return [f"it used the plugin {min(missing_plugins)}"]
    if record["arguments"] != arguments:
        changed_arguments = set(arguments) ^ set(record["arguments"])
        return [f"its arguments changed: {' '.join(sorted(changed_arguments))}"]
    hashes = inputs | hash_files(list_outputs(target, arguments))
    changed_files = sorted({Path(path).name for path, _ in hashes.items() ^ record["files"].items()})
    return [f"{name} changed" for name in changed_files + code_record.find_changes(record["code"])]


def move_tables_aside() -> None:
    """Move the files that make names in RESULT_FILES to previous/, since they describe a replaced model."""
    for path in map(Path, os.environ.get("RESULT_FILES", "").split()):
        try:
            (path.parent / "previous").mkdir(exist_ok=True)
            path.replace(path.parent / "previous" / path.name)
        except FileNotFoundError:  # another job has moved it
            continue


def back_up_outputs(target: Path, arguments: list[str]) -> Path | None:
    """Copy a model or key to replaced/, and return the directory of the copies."""
    if target.suffix not in (".pt", ".key") or not target.exists():
        return None
    directory = target.parent / "replaced" / f"{target.name}-{files.hash_path(target)[:8]}"
    directory.mkdir(parents=True, exist_ok=True)
    for path in {target, *target.parent.glob(f"{target.name}.*"), *map(Path, list_outputs(target, arguments))}:
        if path.exists():
            shutil.copy2(path, directory)
    return directory


def wait_until_visible(target: Path, job_id: str) -> None:
    """A file that another node wrote can appear late on a network file system."""
    deadline = time.monotonic() + VISIBILITY_TIMEOUT
    while time.monotonic() < deadline:
        if target.parent.exists():
            os.listdir(target.parent)  # this refreshes an NFS client's cache
        record = read_record(target)
        if record and record["job_id"] == job_id and hash_files([*record["files"]]) == record["files"]:
            return
        time.sleep(POLL_INTERVAL)
    raise InputError(
        f"{target} did not appear within {VISIBILITY_TIMEOUT} seconds of its job's end. "
        "LAUNCH must wait for the job, and OUT must be on a file system that every node shares"
    )


def make_target(target: Path, extra_inputs: list[str], arguments: list[str]) -> int:
    """Run a script, unless TARGET.made shows that the same code made the file from the same arguments and inputs."""
    inputs = hash_inputs(target, extra_inputs, arguments)
    reasons = find_remake_reasons(target, inputs, arguments)[:MAX_REASONS] if target.exists() else []
    if plan_path := job_progress.get_plan_path():
        job_progress.plan_target(plan_path, target, reasons, arguments)
        return 0
    label = job_progress.count_job()
    if target.exists() and not reasons:
        return 0
    print(f"{label}making {target}" + (f" again: {'; '.join(reasons)}" if reasons else ""), flush=True)

    backup_directory = back_up_outputs(target, arguments)
    header = {"job_id": os.urandom(8).hex(), "files": inputs}
    launcher = shlex.split(os.environ.get("LAUNCH", ""))
    command = [sys.executable, "-m", "aowkit.jobs", "run", str(target), json.dumps(header).encode().hex()]
    job = subprocess.Popen(["env", *launcher, *command, "--", *arguments], close_fds=False)
    try:
        if job.wait() == 0:
            wait_until_visible(target, str(header["job_id"]))
    finally:  # make passes SIGTERM on to this process only
        job.terminate()
        job.wait()
        if backup_directory and files.hash_path(backup_directory / target.name) == files.hash_path(target):
            shutil.rmtree(backup_directory)
        elif backup_directory:
            print(f"kept the earlier {target.name} in {backup_directory}", flush=True)
            move_tables_aside()
    return job.returncode


def run_script(target: Path, header: dict[str, Any], arguments: list[str]) -> None:
    """Run a script in this process, and write TARGET.made if it succeeds."""
    code_record.start_tracing()
    sys.argv = list(arguments)
    try:
        runpy.run_path(arguments[0], run_name="__main__")
    except SystemExit as script_exit:
        if script_exit.code:
            raise
    hashes = header["files"] | hash_files(list_outputs(target, arguments))
    code = code_record.create_record()
    record = header | {
        "arguments": plugins.split_plugin_arguments(arguments)[1],
        "plugins": [path for path in plugins.loaded_paths if code[os.path.relpath(path, code_record.ROOT)]["hashes"]],
        "files": hashes,
        "code": code,
    }
    files.write_text(get_record_path(target), json.dumps(record))


def main() -> int:
    separator_index = sys.argv.index("--")
    action, path, *options = sys.argv[1:separator_index]
    command = sys.argv[separator_index + 1 :]
    if action == "lock":
        exec_with_lock(Path(path), command)
    if action == "make":
        plugin_paths, extra_inputs = plugins.split_plugin_arguments(list(filter(None, options)))
        return make_target(Path(path), extra_inputs, command + [f"{plugins.FLAG}={path}" for path in plugin_paths])
    run_script(Path(path), json.loads(bytes.fromhex(options[0])), command)  # as hex, it survives any launcher's quoting
    return 0


if __name__ == "__main__":
    console.run_main(main, accepts_plugins=False)  # the script loads them

"""The installed `aow` command. It runs the script that its first argument names."""

import runpy
import sys
from pathlib import Path

from aowkit import console
from aowkit.console import InputError

# A wheel keeps the scripts here, where their plain names cannot collide with a user's modules.
SCRIPT_DIRECTORY = Path(__file__).with_name("scripts")
SCRIPTS = {
    "data": "prepare or show a dataset",
    "train": "train a model, with or without a watermark",
    "aow": "generate or show a key",
    "mark": "add the grain watermark to a trained model",
    "protect": "go from a log to a model to ship",
    "inject": "add a watermark to a log, for another trainer",
    "verify": "check a suspect for a watermark",
    "evaluate": "measure utility and validity",
    "models": "recommend for a file of histories, or export a model",
    "attacks": "distill or fine-tune a model, as in the paper",
    "thief": "attack a model in other ways",
    "report": "build one of the paper's tables from make's runs",
    "robustness": "build one of the other tables",
}
SCRIPT_LIBRARIES = ("checkpoints", "profiles")  # the other top-level modules
PACKAGE_MODULES = {
    "curves": "plot training runs' loss and validation scores",
    "figures": "draw a table's figure",
    "latex": "lay a table out for a paper",
    "synthetic": "write a generated log",
    "tables": "print or join tables",
}
SCRIPT_BY_SUBCOMMAND = {
    "prepare": "data",
    "show": "data",
    "generate": "aow",
    "recommend": "models",
    "export": "models",
    "distill": "attacks",
    "finetune": "attacks",
}


def format_usage() -> str:
    lines = ["usage: aow COMMAND [--help] ...", "", "Watermark a recommender, and prove that a service copied it.", ""]
    lines += [f"  {name:11} {summary}" for name, summary in (SCRIPTS | PACKAGE_MODULES).items()]
    lines += ["", f"These also work without their script's name: {', '.join(SCRIPT_BY_SUBCOMMAND)}."]
    return "\n".join(lines)


def names_json_file(arguments: list[str]) -> bool:
    """`show` takes a prepared dataset, which is a zip, or a key, which is JSON."""
    for path in filter(Path.is_file, map(Path, arguments)):
        with path.open("rb") as file:
            if file.read(1) == b"{":
                return True
    return False


def run_command() -> None:
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in ("-h", "--help"):
        print(format_usage())
        return
    if name in SCRIPT_BY_SUBCOMMAND:
        arguments.insert(0, name)
        name = "aow" if name == "show" and names_json_file(arguments) else SCRIPT_BY_SUBCOMMAND[name]
    if name not in SCRIPTS | PACKAGE_MODULES:
        raise InputError(f"there is no command {name!r}\n\n{format_usage()}")
    sys.path.insert(0, str(SCRIPT_DIRECTORY))
    sys.argv = [f"aow {name}", *arguments]
    runpy.run_module(f"aowkit.{name}" if name in PACKAGE_MODULES else name, run_name="__main__", alter_sys=True)


def main() -> None:
    console.run_main(run_command, accepts_plugins=False)  # the script loads them

"""Loading a user's file that registers models, schemes and attacks. Only --plugin loads one, never a checkpoint."""

import importlib.util
import os
import sys
from collections.abc import MutableMapping
from pathlib import Path
from typing import TypeVar

FLAG = "--plugin"

Entry = TypeVar("Entry")

loaded_paths: list[str] = []  # absolute


def split_plugin_arguments(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Return the files that --plugin names anywhere in `arguments`, and the other arguments."""
    paths = []
    other_arguments = []
    remaining = iter(arguments)
    for argument in remaining:
        if argument == FLAG:
            paths.append(next(remaining, ""))
        elif argument.startswith(f"{FLAG}="):
            paths.append(argument.removeprefix(f"{FLAG}="))
        else:
            other_arguments.append(argument)
    return paths, other_arguments


def load_plugin(path: str) -> None:
    path = os.path.abspath(path)
    if path in loaded_paths:
        return
    spec = importlib.util.spec_from_file_location(f"aow_plugin_{len(loaded_paths)}", path)
    if spec is None or spec.loader is None:
        raise FileNotFoundError(f"{FLAG} takes a Python file, and {path} is not one")
    loaded_paths.append(path)
    sys.path.append(str(Path(path).parent))  # last, so that a user's own models.py does not shadow this project's
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def load_plugins_from_arguments() -> None:
    """Remove --plugin from sys.argv, and load its files before the script builds its parser."""
    paths, sys.argv[1:] = split_plugin_arguments(sys.argv[1:])
    script = sys.modules["__main__"]
    if paths and script.__file__:  # a plugin that imports the running script must get that copy of its registry
        sys.modules.setdefault(Path(script.__file__).stem, script)
    for path in paths:
        load_plugin(path)


def add_to_registry(registry: MutableMapping[str, Entry], name: str, entry: Entry) -> None:
    """Make builds file names from `name`, and splits those at + and spaces."""
    if not name.replace("-", "").replace("_", "").isalnum():
        raise ValueError(f"the name {name!r} may hold only letters, digits, - and _")
    if name in registry:
        raise ValueError(f"the name {name!r} is already registered; choose another")
    registry[name] = entry

"""A suspect behind the user's own Python function."""

import importlib.util
import sys
import traceback
from pathlib import Path

from aowkit.api import Recommend
from aowkit.console import InputError


def describe_error_location(error: BaseException) -> str:
    """An error's type and location. Its message and its traceback's source lines could hold a credential."""
    if isinstance(error, SyntaxError):
        filename, line_number = error.filename, error.lineno
    else:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        filename, line_number = frame.filename, frame.lineno
    return f"{type(error).__name__} in {Path(str(filename)).name}, line {line_number}"


def load_function(path: str, function_name: str) -> Recommend:
    spec = importlib.util.spec_from_file_location("aow_suspect", path)
    if not spec or not spec.loader:
        raise InputError("--suspect takes FILE.py:NAME, a Python file and a function in it")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(Path(path).resolve().parent))  # as for any script, so that it can import its siblings
    try:
        spec.loader.exec_module(module)
    except SystemExit:  # its exit code would be taken for a verdict
        raise InputError(f"{path} exited while it was being loaded") from None
    except (ModuleNotFoundError, FileNotFoundError):
        raise
    except Exception as error:
        raise InputError(f"{path} could not be loaded: {describe_error_location(error)}") from None
    if not callable(getattr(module, function_name, None)):
        raise InputError(f"{path} has no function {function_name}")
    return getattr(module, function_name)

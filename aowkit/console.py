"""What every script shares: parsing arguments, showing progress and reporting errors."""

import argparse
import io
import json
import math
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from aowkit import plugins

if TYPE_CHECKING:
    from tqdm import tqdm

EXIT_ERROR = 2  # argparse's exit code, and no verdict's
EXIT_INTERRUPTED = 130  # the shell's codes for SIGINT and SIGPIPE
EXIT_BROKEN_PIPE = 141
CLEAR_LINE = "\r\033[K"
TERMINAL_BAR_DELAY = 1  # seconds before a progress bar appears
TERMINAL_BAR_INTERVAL = 0.2
LOG_BAR_INTERVAL = 10

Element = TypeVar("Element")


class InputError(ValueError):
    """The user's input is at fault, so the message is shown without a traceback."""


def log_message(message: str) -> None:
    """Write a line to stderr, over any progress bar."""
    print(CLEAR_LINE + message if sys.stderr.isatty() else message, file=sys.stderr)


def create_progress_bar(label: str, total: float | None = None, unit: str = "step", initial: int = 0) -> "tqdm":
    """A bar on stderr that stays hidden for short work, and is written rarely to a log file."""
    from tqdm import tqdm  # `import aow` and replaying a transcript do not need it

    is_terminal = sys.stderr.isatty()
    return tqdm(
        desc=label,
        total=total,
        initial=initial,
        unit=unit,
        unit_scale=unit in ("B", "row"),
        delay=TERMINAL_BAR_DELAY if is_terminal else LOG_BAR_INTERVAL,
        mininterval=TERMINAL_BAR_INTERVAL if is_terminal else LOG_BAR_INTERVAL,
        leave=False,
        disable=os.environ.get("RANK", "0") != "0",  # under torchrun, one process draws it
    )


def iter_with_progress(elements: Sequence[Element], label: str, unit: str = "step") -> Iterator[Element]:
    if len(elements) == 1:
        yield elements[0]
        return
    with create_progress_bar(label, len(elements), unit) as progress_bar:
        for element in elements:
            yield element
            progress_bar.update()


def create_parser(description: str | None) -> argparse.ArgumentParser:
    epilog = f"{plugins.FLAG} FILE loads your own models, schemes and attacks, and may be repeated."
    formatter = argparse.RawDescriptionHelpFormatter
    return argparse.ArgumentParser(description=description, epilog=epilog, formatter_class=formatter)


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="cpu, cuda or cuda:N (default: a free GPU, or else the CPU)")


def add_skip_unused_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--skip-unused", action="store_true", help="ignore flags that have no effect on this job")


def to_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def describe_range(minimum: float, maximum: float) -> str:
    return f"at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"


def create_number_parser(number_type: type, minimum: float, maximum: float = math.inf) -> Callable[[str], float]:
    """An argparse type for finite numbers from `minimum` to `maximum`."""

    def parse_number(text: str) -> float:
        value = number_type(text)
        if not minimum <= value <= maximum or value == math.inf:
            raise argparse.ArgumentTypeError(f"must be {describe_range(minimum, maximum)}, not {text}")
        return value

    parse_number.__name__ = number_type.__name__  # argparse's messages show it
    return parse_number


parse_positive_int = create_number_parser(int, 1)
parse_fraction = create_number_parser(float, 0, 1)
parse_seed = create_number_parser(int, 0, 10**18)


def get_given_arguments(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Those of `names` that are not None, as keyword arguments."""
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def reject_unused_flags(
    args: argparse.Namespace, parser: argparse.ArgumentParser, names: Iterable[str], condition: str
) -> None:
    """A flag that has no effect is a mistake, unless it comes from make, whose jobs share their flags."""
    for name in names:
        if getattr(args, name) != parser.get_default(name) and not getattr(args, "skip_unused", False):
            raise InputError(f"{to_flag(name)} has no effect {condition}")


def is_user_error(error: BaseException) -> bool:
    return isinstance(error, InputError | OSError | ModuleNotFoundError | UnicodeError | json.JSONDecodeError)


def describe_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, ModuleNotFoundError):
        return f"this needs {error.name}, which is not installed"
    return str(error)


def run_main(main: Callable[[], int | None], accepts_plugins: bool = True) -> NoReturn:
    """Run a script. Every failure has exit code 2, because Python's own 1 means "not detected"."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that temporary files are removed
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # the encoding that the scripts read
    try:
        if accepts_plugins:
            plugins.load_plugins_from_arguments()
        exit_code = main()
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        exit_code = EXIT_BROKEN_PIPE
    except Exception as error:
        log_message(f"error: {describe_error(error)}" if is_user_error(error) else traceback.format_exc().rstrip())
        exit_code = EXIT_ERROR
    except KeyboardInterrupt:
        log_message("interrupted")
        exit_code = EXIT_INTERRUPTED
    sys.exit(exit_code)

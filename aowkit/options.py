"""The options of a user's own model or scheme, as NAME=VALUE flags."""

import argparse
import json
from collections.abc import Mapping

from aowkit.console import InputError

OptionValue = bool | int | float | str
Options = Mapping[str, OptionValue]


def parse_option(text: str) -> tuple[str, OptionValue]:
    """An argparse type. The value is a number, true or false, or otherwise text."""
    name, equals_sign, value_text = text.partition("=")
    if not name or not equals_sign:
        raise argparse.ArgumentTypeError(f"must be NAME=VALUE, not {text}")
    try:
        value = json.loads(value_text)
    except ValueError:
        value = value_text
    return name, value if isinstance(value, OptionValue) else value_text


def add_option_argument(parser: argparse.ArgumentParser, flag: str, description: str) -> None:
    parser.add_argument(flag, type=parse_option, action="append", metavar="NAME=VALUE", help=description)


def resolve_options(defaults: Options, given: Options, owner_name: str) -> dict[str, OptionValue]:
    """`defaults`, updated with `given`. Each value must have the type of its default."""
    resolved = dict(defaults)
    for name, value in given.items():
        if name not in defaults:
            raise InputError(f"{owner_name} has no option {name!r}; it has {', '.join(defaults) or 'none'}")
        expected_type = type(defaults[name])
        if type(value) is not expected_type and (type(value), expected_type) != (int, float):
            raise InputError(f"{owner_name}'s option {name}={value!r} must be of type {expected_type.__name__}")
        resolved[name] = expected_type(value)
    return resolved

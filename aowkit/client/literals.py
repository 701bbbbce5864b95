"""The literal values in a request. Any of them may be a credential, or an item id that an accuser chose."""

import contextlib
import itertools
import json
import re
import urllib.parse
from collections.abc import Iterable

from aowkit.items import ItemIndex

JSON_STRING = r'"(?:[^"\\]|\\.)*"'
REDACTED = "[removed]"
MIN_SUBSTRING_LENGTH = 4  # characters; a shorter literal is redacted only where it is a whole id
MAX_INCIDENTAL_IDS = 8  # numbers such as a version or a list length may also be item ids


def decode_literals(text: str) -> list[str]:
    """`text` as it is, without percent-encoding, and as the JSON strings in it."""
    literals = [text, urllib.parse.unquote(text), urllib.parse.unquote_plus(text)]
    for string in re.findall(JSON_STRING, text):
        with contextlib.suppress(ValueError):
            literals.append(json.loads(string))
    return list(dict.fromkeys(literals))


def split_tokens(literal: str) -> list[list[str]]:
    """Tokenize `literal` at each level of punctuation, since an id or a credential may contain some."""
    separators = (r"\s+", r"[/?&=]+", r'[\s/?&=,;|"\[\]{}]+', r"[^\w.-]+", r"[\W_]+")
    return [list(filter(None, re.split(separator, literal))) for separator in separators]


def count_item_ids(texts: Iterable[str], item_index: ItemIndex) -> int:
    """The number of distinct items that `texts` name."""
    literals = [literal for text in texts for literal in decode_literals(text)]
    tokens = {token for literal in literals for tokens in split_tokens(literal) for token in tokens}
    return len({item_index[token] for token in (*literals, *tokens)} - {-1})


def contains_item_ids(texts: list[str], item_index: ItemIndex) -> bool:
    """Whether `texts` hold a comma-separated list of item ids, or more ids than would occur by chance."""
    for literal in (literal for text in texts for literal in decode_literals(text)):
        for left, right in itertools.pairwise(literal.split(",")):
            left_token = re.split(r"[\[=]", left)[-1].strip(' "')
            right_token = re.split(r"[]&}]", right)[0].strip(' "')
            if left_token != right_token and min(item_index[left_token], item_index[right_token]) >= 0:
                return True
    return count_item_ids(texts, item_index) > MAX_INCIDENTAL_IDS


class Redactor:
    """Removes a request's literals from the ids that a server returns, since a server can echo its request."""

    def __init__(self, texts: Iterable[str], item_index: ItemIndex) -> None:
        self.item_index = item_index
        literals = [literal for text in texts for literal in decode_literals(text)]
        self.tokens = {
            *literals,
            *(token for literal in literals for tokens in split_tokens(literal) for token in tokens),
        }
        substrings = sorted((token for token in self.tokens if len(token) >= MIN_SUBSTRING_LENGTH), key=len)
        self.pattern = re.compile("|".join(map(re.escape, reversed(substrings))) or "(?!)")

    def redact(self, item: str) -> str:
        """One of the key's own ids is no secret, even if the request holds part of it."""
        if self.item_index[item] >= 0:
            return item
        return REDACTED if item in self.tokens else self.pattern.sub(REDACTED, item)

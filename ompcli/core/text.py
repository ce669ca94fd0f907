"""Text that is safe to show, whatever a file or a class was named."""

import re
from pathlib import Path
from typing import Any, TypeVar

Value = TypeVar("Value")

_CONTROLS = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)
"""Control characters, line breaks, what turns text around, and bytes that were not UTF-8."""


def printable(text: str) -> str:
    """Return the text with each control character written as its escape, such as \\x1b."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def printable_copy(value: Value) -> Value:
    """Return a result with every text and path in it made printable."""
    copy: Any = value
    if isinstance(value, str | Path):
        copy = type(value)(printable(str(value)))
    elif isinstance(value, list | tuple):
        copy = type(value)(map(printable_copy, value))
    elif isinstance(value, dict):
        copy = {printable_copy(key): printable_copy(item) for key, item in value.items()}
    elif hasattr(value, "model_copy"):
        copy = value.model_copy(update=printable_copy(vars(value)))
    return copy

"""How a model's results depend on the length of a sequence, and on its padding."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True)
class Lengths:
    """A saved generator holds these among its settings."""

    #: The most tokens in a prompt and its continuation together.
    max_length: int
    #: When the longest sequence of a batch reaches one of these lengths, all users turn to the next rotary table.
    switches: Sequence[int] = ()
    #: When a batch reaches one of these, padding included, its caches are filled again from the whole text.
    restarts: Sequence[int] = ()
    #: The length up to which the masks are only causal; None if they always are.
    window: int | None = None
    #: Whether a prompt gives the same logits with padding as without.
    ignores_padding: bool = True

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "Lengths":
        return cls(**{each.name: settings[each.name] for each in fields(cls) if each.name in settings})

    def first_row(self, length: int, capacity: int) -> int:
        """Where the rotary table for sequences of this length starts."""
        return bisect_right(self.switches, length) * capacity

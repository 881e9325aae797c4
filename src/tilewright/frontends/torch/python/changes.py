"""What a trace has assigned in Python objects."""

from types import ModuleType
from typing import Any, NamedTuple

from tilewright.frontends.torch.python.copies import Copies
from tilewright.frontends.torch.python.holders import ABSENT, Slot, differences
from tilewright.frontends.torch.python.opaque import traced_in
from tilewright.frontends.torch.python.reach import Reach
from tilewright.frontends.torch.python.uses import may_have_assigned


class Change(NamedTuple):
    #: What was written: the slot's own subject, or a private copy of it.
    subject: Any
    old: Any
    new: Any


def changes_in(reach: Reach, copies: Copies) -> dict[Slot, Change]:
    """A package gains an attribute when one of its modules is imported, which does not count."""
    found = {}
    for holder in reach.holders:
        subject = copies.copies.get(id(holder.subject), holder.subject)
        before, now = holder.before, holder.read(subject)
        if subject is holder.subject:  # the rest of it may be another thread's doing
            before, now = holder.seen(before), holder.seen(now)
        now = {key: copies.original(value) for key, value in now.items()}
        for key in differences(before, now):
            slot, new = Slot(holder, key), now.get(key, ABSENT)
            is_ours = subject is not holder.subject or list(traced_in(new)) or may_have_assigned(reach, slot)
            if is_ours and not isinstance(new, ModuleType):
                found[slot] = Change(subject, before.get(key, ABSENT), new)
    return found


def undo(changes: dict[Slot, Change]) -> None:
    for slot, change in changes.items():
        slot.holder.put(change.subject, slot.key, change.old)

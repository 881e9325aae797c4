"""What a trace has assigned in Python objects, or could have: other threads may be using them at the same time."""

from collections import Counter, OrderedDict, defaultdict, deque
from functools import cache, partial
from types import ModuleType
from typing import Any, NamedTuple

from tilewright.frontends.torch.python import bytecode
from tilewright.frontends.torch.python.copies import Copies
from tilewright.frontends.torch.python.holders import ABSENT, Elements, Items, Slot, differences
from tilewright.frontends.torch.python.opaque import traced_in
from tilewright.frontends.torch.python.origins import is_in_package
from tilewright.frontends.torch.python.reach import Reach


class Change(NamedTuple):
    #: What was written: the slot's own subject, or a private copy of it.
    subject: Any
    old: Any
    new: Any


_NARROWED = (dict, defaultdict, Counter, OrderedDict, list, deque)


def _only_name(reach: Reach, slot: Slot) -> str | None:
    """The name that code must mention to reach what the slot holds, or None if it could do without."""
    if isinstance(slot.key, str) and slot.key == "cell_contents":
        return slot.holder.path
    return slot.key if slot.holder.keys is not None and reach.has_names(slot.holder) else None


def may_have_assigned(reach: Reach, slot: Slot) -> bool:
    """Whether the traced code could have changed the slot. If it could not, another thread did."""
    holder = slot.holder
    if reach.has_names(holder):
        return holder.keys is None or any(bytecode.may_assign(code, slot.key) for code in reach.code)
    if not isinstance(holder, Items | Elements) or id(holder.subject) in reach.used:
        return True
    names = [_only_name(reach, x) or x.key for x in reach.slots.get(id(holder.subject), ()) if isinstance(x.key, str)]
    return any(
        bytecode.writes_items(code)
        for code in reach.code
        if not is_in_package(code.co_filename) or any(bytecode.mentions(code, name) for name in names)
    )


def _constant_keys(reach: Reach, name: str | None) -> set[Any] | None:
    found = [bytecode.constant_keys(code, name) for code in reach.code if name and bytecode.mentions(code, name)]
    return None if None in found else set().union(*filter(None, found))


def narrow(reach: Reach) -> None:
    """Of a dict that code indexes by constants, no other item counts; nor does a list that it only adds to."""
    keys_for = cache(partial(_constant_keys, reach))
    for holder in reach.holders:
        key = id(holder.subject)
        is_only_in_slots = key in reach.slots and key not in reach.fixed
        if type(holder.subject) in _NARROWED and is_only_in_slots and not reach.has_names(holder):
            found = [keys_for(_only_name(reach, slot)) for slot in reach.slots[key]]
            keys = set().union(*filter(None, found)) if all(found) else None
            if isinstance(holder, Elements):
                holder.is_guarded = keys != {bytecode.APPENDS}
            else:
                holder.keys = keys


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

"""The schedules that take the place of a target's defaults. Each is parsed only when its kernel turns up."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from tilewright.errors import UnmatchedScheduleError, warn
from tilewright.options import ScheduleOptions
from tilewright.targets import tuning_file

if TYPE_CHECKING:
    from tilewright.ir.schedule import Sequence


@dataclass(frozen=True, eq=False)
class Schedules(Mapping[str, "Sequence"]):
    """By their kernels' fingerprints."""

    #: The text of the user's own, and its name.
    given: tuple[str, str] | None = None
    #: The text of each that tuning has found.
    tuned: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, options: ScheduleOptions, device_key: str) -> "Schedules":
        tuned = {} if options.tune is False else tuning_file.winners(device_key)
        if options.schedule is None:
            return cls(None, tuned)
        from tilewright.frontends.mlir.schedules import schedule_text

        return cls(schedule_text(options.schedule), tuned)

    @cached_property
    def users(self) -> "Mapping[str, Sequence]":
        return _parse(*self.given) if self.given else {}

    def __getitem__(self, key: str) -> "Sequence":
        return self.users.get(key) or _parse(self.tuned[key], f"{tuning_file.location()}[{key}]")[key]

    def __iter__(self) -> Iterator[str]:
        return iter({*self.users, *self.tuned})

    def __len__(self) -> int:
        return len({*self.users, *self.tuned})

    def users_text(self, changes: Mapping[str, str] = {}) -> str:
        """Without the kernels that may have been printed around them."""
        from tilewright.ir.text import to_text

        return "".join(changes.get(key) or to_text(sequence) for key, sequence in self.users.items())

    def changed(self, texts: Mapping[str, str]) -> "Schedules":
        tuned = {**self.tuned, **{key: text for key, text in texts.items() if key not in self.users}}
        return replace(self, given=self.given and (self.users_text(texts), self.given[1]), tuned=tuned)

    def require_kernels(self, fingerprints: Collection[str]) -> None:
        """A schedule that applies to nothing is a mistake that would otherwise go unseen.

        Where others do apply, a release may have fused that part differently, which is only worth a warning. A
        kernel that packs becomes another kernel when the width of its panels is changed.
        """
        wanted = {key: each for key, each in self.users.items() if not each.kernel.string_value().startswith("pack_")}
        missing = [key for key in wanted if key not in fingerprints]
        if missing and len(missing) < len(wanted):
            warn(f"the program does not have the kernels {', '.join(missing)}, so their schedules are not used")
        elif missing:
            from tilewright.ir.diagnostics import diagnostic

            hint = "  hint: a schedule is for one model at one shape; print this one's with --emit schedule"
            message = f"schedule.sequence is for the kernel {missing[0]}, which this program does not have\n{hint}"
            raise diagnostic(UnmatchedScheduleError, wanted[missing[0]].location, message)


def _parse(text: str, name: str) -> "Mapping[str, Sequence]":
    from tilewright.frontends.mlir.schedules import read_schedules

    return read_schedules(text, name)

"""What a user may ask of the compiler. Keywords, flags, checks and the manual's tables all come from these classes."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias

import attrs

from tilewright.errors import OptionError

MOST_THREADS = 1024
MOST_CHIPS = 64  # the simulator builds each chip's ops
DEFAULT_BUDGET = 60.0
_LEARNED, _LEARNED_SECONDS = "learned", 18.0
_TIME_UNITS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}
#: Rows and columns of chips.
Mesh: TypeAlias = tuple[int, int]
ONE_CHIP: Mesh = 1, 1
#: A value for the whole model, or one for each glob on module paths.
ByPath: TypeAlias = Any


class Group(Enum):
    """When an option applies."""

    IMPORT = "import"
    PRECISION = "precision"
    TARGET = "target"
    SEARCH = "search"
    RUN = "run"


def from_word(word: Any) -> Any:
    return {"true": True, "false": False}.get(str(word).lower(), word)


class Kind(NamedTuple):
    """A kind of value that options take."""

    #: In words, for the manual and for ``--help``.
    values: str
    #: Takes the option's name and a value. Gives that as plain JSON, or raises `OptionError`.
    convert: Callable[[str, Any], Any]
    #: The type of its flag, which may be repeated if that is a list; and what turns the flag's value into the option's.
    flag: Any = str
    from_flag: Callable[[Any], Any] = from_word
    metavar: str | None = None
    bounds: tuple[int | None, int | None] = None, None


def choice(*choices: Any) -> Kind:
    def convert(name: str, given: Any) -> Any:
        value = given.lower() if isinstance(given, str) else given
        if not any(type(value) is type(each) and value == each for each in choices):
            raise OptionError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}")
        return value

    return Kind(", ".join(f"`{each}`" for each in choices), convert)


def paths(name: str, given: Any) -> list[str]:
    names = [given] if isinstance(given, str) else list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(each, str) for each in names):
        raise OptionError(f"{name} takes module paths, as strings, not {given!r}")
    return names


def from_globs(values: list[str]) -> Any:
    """A value with no glob is for the whole model, and those with globs override it."""
    pairs = sorted((value.rpartition("=") for value in values), key=lambda parts: bool(parts[1]))
    chosen = {glob or "*": from_word(value) for glob, _, value in pairs}
    return chosen["*"] if list(chosen) == ["*"] else chosen


def by_path(kind: Kind) -> Kind:
    """One value, or a dict from globs on module paths to values."""

    def convert(name: str, given: Any) -> Any:
        is_dict = isinstance(given, Mapping)
        return (
            {glob: kind.convert(name, given[glob]) for glob in paths(name, given)}
            if is_dict
            else kind.convert(name, given)
        )

    return Kind(kind.values, convert, list[str], from_globs, "[GLOB=]VALUE")


def whole_number(most: int | None = None, least: int = 1) -> Kind:
    values, limit = f"from {least} to {most}" if most else f"above {least - 1}", most or (1 << 63) - 1

    def convert(name: str, given: Any) -> int:
        if isinstance(given, bool) or not isinstance(given, Integral) or not least <= int(given) <= limit:
            raise OptionError(f"{name} must be a whole number {values}, not {given!r}")
        return int(given)

    return Kind(f"A number {values}", convert, int, bounds=(least, most))


def amount(name: str, given: Any, meaning: str) -> float:
    if isinstance(given, bool) or not isinstance(given, Real) or not (given > 0 and given < 1e18):  # type: ignore[operator]
        raise OptionError(f"{name} must be {meaning}, not {given!r}")
    return float(given)


def seconds_of(name: str, given: Any) -> float:
    found = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", given.lower()) if isinstance(given, str) else None
    seconds = float(found[1]) * _TIME_UNITS.get(found[2], 0) if found else 0
    return amount(name, seconds or given, "a time above 0, such as 90s or 5m")


def mesh_from(given: Any) -> Mesh:
    """From rows and columns, text such as ``1x2``, or the length of one row."""
    found = re.fullmatch(r"\s*(?:(\d{1,6})\s*[x×,]\s*)?(\d{1,6})\s*", given.lower()) if isinstance(given, str) else None
    sizes = [*map(int, found.groups("1"))] if found else [*given] if isinstance(given, list | tuple) else [given]
    are_counts = all(isinstance(n, Integral) and not isinstance(n, bool) and int(n) > 0 for n in sizes)
    if len(sizes) not in (1, 2) or not are_counts:
        raise OptionError(f"mesh must be the rows and columns of chips, such as (1, 2), not {given!r}")
    rows, columns = map(int, [1, *sizes][-2:])
    if rows * columns > MOST_CHIPS:
        raise OptionError(f"a mesh of {rows}×{columns} is beyond the limit of {MOST_CHIPS} chips")
    return rows, columns


def _text_or_path(name: str, given: Any) -> str:
    if not isinstance(given, str | os.PathLike):
        raise OptionError(f"{name} takes a file's path or its text, not {type(given).__name__}")
    return os.fsdecode(given)


def rule_texts(name: str, given: Any) -> list[str]:
    """A string that has no comparison in it, and one line, is a file's path."""
    texts = []
    for each in given if isinstance(given, list | tuple) else [given]:
        text = _text_or_path(name, each)
        try:
            is_text = isinstance(each, str) and re.search(r"[=<>\n]|pdl\.pattern", text)
            texts.append(text if is_text else Path(text).read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise OptionError(f"{name} takes equations or their file, and cannot read {text}: {reason}") from None
    return texts


class Budget(NamedTuple):
    """What ``tune`` asks for."""

    seconds: float
    #: Whether a policy proposes the first candidates, and whether a search follows.
    is_learned: bool = False
    explores: bool = True

    @classmethod
    def of(cls, name: str, given: Any) -> Self:
        learned, plus, time = map(str.strip, given.lower().partition("+")) if isinstance(given, str) else ("", "", "")
        if learned == _LEARNED:
            return cls(seconds_of(name, time), True) if plus else cls(_LEARNED_SECONDS, True, False)
        return cls(DEFAULT_BUDGET if given is True else seconds_of(name, given))


def _budget(name: str, given: Any) -> float | str:
    if given is False:
        return given
    return str(given) if (budget := Budget.of(name, given)).is_learned else budget.seconds


SWITCH = choice(False, True)._replace(flag=bool)
NAME = Kind("A name", lambda _, given: given, from_flag=str)
MESH = Kind("Rows and columns, such as `1x2`", lambda _, given: list(mesh_from(given)), metavar="ROWSxCOLUMNS")


class Declaration(NamedTuple):
    group: Group
    kind: Kind
    default: Any
    meaning: str
    #: Whether a saved program keeps it.
    is_saved: bool


def option(group: Group, kind: Kind, default: Any, meaning: str, *, saved: bool = True) -> Any:
    """A field of an `Options` class. None stands for its default."""

    def convert(given: Any, field: Any) -> Any:
        return default if given is None else kind.convert(field.name, given)

    metadata = {Declaration: Declaration(group, kind, default, meaning, saved)}
    return attrs.field(default=None, converter=attrs.Converter(convert, takes_field=True), metadata=metadata)


@attrs.frozen(kw_only=True, slots=False)
class Options:
    """Those of every target. A target's own are in a subclass."""

    target: Any = option(Group.TARGET, NAME, "cpu", "What to compile for.")
    entry: str | None = option(
        Group.IMPORT, NAME, None, "The MLIR function: by default `main`, `forward` or the only public one.", saved=False
    )
    max_iterations: int = option(  # native code cannot be interrupted, so a loop that never ends must fail
        Group.IMPORT, whole_number(), 10**8, "How often an MLIR `while` loop may repeat in one run.", saved=False
    )
    mesh: Any = option(Group.IMPORT, MESH, None, "The chips that an MLIR file's collectives span.")
    saturate: bool = option(
        Group.PRECISION, SWITCH, False, "Rewrites the graph by real algebra, wherever that is estimated to be faster."
    )
    accurate: bool = option(
        Group.PRECISION, SWITCH, False, "Rewrites elementwise formulas by real algebra, so that they lose fewer bits."
    )
    rules: list[str] | None = option(
        Group.PRECISION,
        Kind("Equations or PDL, as text or in files", rule_texts, list[str], list, "RULES"),
        None,
        "More rules for `saturate` and `accurate`.",
    )
    threads: int | None = option(
        Group.RUN,
        whole_number(MOST_THREADS),
        None,
        "The threads of one call: by default, and at most, the usable cores.",
    )
    freeze: bool = option(
        Group.RUN, SWITCH, False, "Takes the weights and Python state as they are, and checks neither.", saved=False
    )

    def __attrs_post_init__(self) -> None:
        if self.rules and not self.uses_algebra:
            raise OptionError("rules are for saturate or accurate, and neither is asked for")

    @classmethod
    def declarations(cls) -> dict[str, Declaration]:
        return {field.name: field.metadata[Declaration] for field in attrs.fields(cls)}

    def replace(self, **changes: Any) -> Self:
        return attrs.evolve(self, **changes)

    def given(self, *groups: Group) -> dict[str, Any]:
        """Those that are not at their defaults, of these groups or of all."""
        declared = ((name, each) for name, each in self.declarations().items() if not groups or each.group in groups)
        return {name: value for name, each in declared if (value := getattr(self, name)) != each.default}

    def to_save(self) -> dict[str, Any]:
        declared = self.declarations()
        return {"target": self.target} | {name: x for name, x in self.given().items() if declared[name].is_saved}

    @property
    def uses_algebra(self) -> bool:
        return self.saturate or self.accurate

    @property
    def target_name(self) -> str:
        return str(self.target["name"] if isinstance(self.target, dict) else self.target)

    @property
    def mesh_shape(self) -> Mesh:
        return mesh_from(self.mesh) if self.mesh else ONE_CHIP

    def check_traced(self) -> None:
        """Refuses what a PyTorch model cannot have. `check_generator` and `check_step` refuse more."""
        for name in self.given(Group.IMPORT).keys() - {"max_iterations"}:
            raise OptionError(f"{name} is for an MLIR module, and this model is not one")

    def check_generator(self) -> None:
        for name in ("trace", "schedule", "tune"):
            if getattr(self, name, None):
                raise OptionError(f"{name} is for a program, and a generator does not take it")

    def check_step(self, *, has_memory_budget: bool) -> None:
        """For a step of training."""


@attrs.frozen(kw_only=True, slots=False)
class ScheduleOptions(Options):
    """Those of a target whose kernels have schedules."""

    schedule: str | None = option(
        Group.SEARCH,
        Kind("A path or text", _text_or_path, Path, metavar="FILE"),
        None,
        "Edited schedules, as the stage `schedule` prints them.",
        saved=False,
    )
    tune: float | str | None = option(
        Group.SEARCH,
        Kind(
            "Seconds, text such as `5m`, `True` for a minute, `learned`, `learned+5m`, or `False`",
            _budget,
            metavar="TIME",
        ),
        None,
        "How long to search for faster schedules, and whether a trained policy proposes them. `False` ignores what "
        "earlier searches found.",
        saved=False,
    )
    tune_policy: str | None = option(
        Group.SEARCH,
        Kind("A path", _text_or_path, Path, metavar="FILE"),
        None,
        'The policy for `tune="learned"`, in place of the one that ships.',
        saved=False,
    )


def tuning_budget(options: Options) -> Budget | None:
    return Budget.of("tune", options.tune) if isinstance(options, ScheduleOptions) and options.tune else None


def is_scheduled(options: Options) -> bool:
    """Whether they give schedules or ask for tuning, both of which are for fixed sizes."""
    return isinstance(options, ScheduleOptions) and bool(options.schedule or options.tune)


_is_part = ContextVar("is_part", default=False)
is_part = _is_part.get


@contextmanager
def in_part() -> Iterator[None]:
    """For compiling one piece of a model, where a name or a schedule that matches nothing may be for another piece."""
    token = _is_part.set(True)
    try:
        yield
    finally:
        _is_part.reset(token)


@contextmanager
def specializing(options: Options, *, is_first: bool) -> Iterator[Options]:
    """For compiling a model more than once. Only the first is tuned, and must fit the user's schedules."""
    if is_first:
        yield options
        return
    with in_part():
        yield options.replace(tune=None) if tuning_budget(options) else options

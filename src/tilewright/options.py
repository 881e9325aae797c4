"""What a user may ask of the compiler."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any, TypeAlias

from tilewright.errors import OptionError
from tilewright.ir.chips import MESH_BOARDS, ONE_CHIP, TARGETS, Chip, Mesh, chip_for

STAGES = ("ttir", "optimized", "linalg", "fused", "schedule", "vector", "llvm", "asm", "torch")
CARD_STAGES = ("ttir", "optimized", "hoisted", "unplanned", "ttnn", "python", "simulated", "torch")
PASSES = {
    "unroll-mesh": "do the work of every chip of a mesh",
    "simplify": "CSE, dead code, identities, permutes, batch norm and masks",
    "fold-constants": "evaluate masks and small constants",
    "recognise": "find GELU, softmax, the norms and attention",
    "decompose": "spell composite ops out",
    "ttir-to-linalg": "lower the primitive ops to linalg",
    "fuse": "pack, fuse and outline kernels",
    "const-eval": "move what depends only on weights to functions of its own",
    "choose-schedules": "give each kernel this CPU's default schedule",
    "apply-schedule": "turn each kernel into vector loops",
    "bufferize": "plan the arena, and pass buffers",
}
DEFAULT_ITERATIONS = 100_000_000  # native code cannot be interrupted, so a loop that never ends must fail
MOST_THREADS = 1024
MOST_CHIPS = 64  # the simulator builds each chip's ops
_SEMAPHORE_BYTES = 16 << 10  # each distinct collective keeps up to 128
DEFAULT_SOLVER_SECONDS = 10.0
POLICIES = ("auto", "dram", "greedy", "breadth-first", "optimal")
#: The options that decide where tensors live and how the program is launched.
PLANNING = ("policy", "l1_cap", "layouts", "solver_seconds", "trace")
CPUS = ("native", "x86-64", "avx2", "avx512", "neon", "sve", "sve512")
FOR_THE_CPU = ("cpu", "schedule", "tune")
CPU_WEIGHT_DTYPES = ("f32", "bf16", "int8")
DEFAULT_BUDGET = 60.0
_TIME_UNITS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}
_COUNT = r"[1-9]\d{0,5}"
_LAYOUT = rf"dram|l1|(height|width)_sharded(:{_COUNT})?|block_sharded(:{_COUNT}x{_COUNT})?"


#: A value for the whole model, or one for each glob on module paths.
ByPath: TypeAlias = Any
#: The options for a card that may differ by module path, with their choices. The first is the default.
PRECISIONS: dict[str, tuple[Any, ...]] = {
    "weight_dtype": ("bf16", "bfp8", "bfp4", "f32"),
    "activation_dtype": ("bf16", "f32"),
    "math_fidelity": ("hifi4", "hifi3", "hifi2", "lofi"),
    "fp32_accumulation": (True, False),
}
_CHOICES: dict[str, tuple[Any, ...]] = {"device": ("sim", "ttnn"), "const_eval": ("host", "device", "off")}
_CHOICES |= {"policy": POLICIES, "trace": (False, True), "fuse_kernels": (False, True), "cpu": CPUS}
_CHOICES |= {"freeze": (False, True)}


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


def _choice(name: str, value: Any, choices: Sequence[Any]) -> Any:
    value = value.lower() if isinstance(value, str) else value
    if not any(type(value) is type(each) and value == each for each in choices):
        raise OptionError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}")
    return value


def _names(name: str, given: Any) -> list[str]:
    names = [given] if isinstance(given, str) else list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(each, str) for each in names):
        raise OptionError(f"{name} takes module paths, as strings, not {given!r}")
    return names


def _layout(given: Any) -> str:
    if not isinstance(given, str) or not re.fullmatch(_LAYOUT, given.lower()):
        known = "dram, l1, height_sharded[:CORES], width_sharded[:CORES] or block_sharded[:ROWSxCOLUMNS]"
        raise OptionError(f"a layout is {known}, not {given!r}")
    return given.lower()


def _amount(name: str, given: Any, meaning: str) -> float:
    if isinstance(given, bool) or not isinstance(given, Real) or not (given > 0 and given < 1e18):  # type: ignore[operator]
        raise OptionError(f"{name} must be {meaning}, not {given!r}")
    return float(given)


def seconds_of(name: str, given: Any) -> float:
    found = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", given.lower()) if isinstance(given, str) else None
    seconds = float(found[1]) * _TIME_UNITS.get(found[2], 0) if found else 0
    return _amount(name, seconds or given, "a time above 0, such as 90s or 5m")


def mesh_from(given: Any) -> Mesh:
    """From rows and columns, text such as ``1x2``, or the length of one row."""
    spelled = (
        re.fullmatch(r"\s*(?:(\d{1,6})\s*[x×,]\s*)?(\d{1,6})\s*", given.lower()) if isinstance(given, str) else None
    )
    sizes = [*map(int, spelled.groups("1"))] if spelled else [*given] if isinstance(given, list | tuple) else [given]
    if len(sizes) not in (1, 2) or not all(
        isinstance(n, Integral) and not isinstance(n, bool) and int(n) > 0 for n in sizes
    ):
        raise OptionError(f"mesh must be the rows and columns of chips, such as (1, 2), not {given!r}")
    rows, columns = map(int, [1, *sizes][-2:])
    if rows * columns > MOST_CHIPS:
        raise OptionError(f"a mesh of {rows}×{columns} is beyond the limit of {MOST_CHIPS} chips")
    return rows, columns


def _sharding(given: Any) -> Any:
    def along_one_axis(way: Any) -> Any:
        if isinstance(way, Mapping):
            return {glob: _choice("shard", way[glob] or "none", ("tensor", "none")) for glob in _names("shard", way)}
        return _choice("shard", way or "none", ("batch", "tensor", "none"))

    if isinstance(given, list | tuple) and len(given) != 2:
        raise OptionError(f"shard takes one way, or one for the mesh's rows and one for its columns, not {given!r}")
    return list(map(along_one_axis, given)) if isinstance(given, list | tuple) else along_one_axis(given)


def _l1_cap(given: Any) -> float:
    cap = _amount("l1_cap", given, meaning := "a share of L1 above 0 and up to 1, or at least 1,024 bytes")
    if 1 < cap < 1024:
        raise OptionError(f"l1_cap must be {meaning}, not {given!r}")
    return cap


@dataclass(frozen=True)
class Options:
    """Once it is made, each field is plain JSON, but for a policy of the user's own. None stands for the default."""

    target: Any = "cpu"
    threads: int | None = None
    device: str | None = None
    weight_dtype: ByPath = None
    activation_dtype: ByPath = None
    math_fidelity: ByPath = None
    fp32_accumulation: ByPath = None
    hoist: Any = None
    const_eval: Any = None
    policy: Any = None
    l1_cap: float | None = None
    layouts: Any = None
    solver_seconds: float | None = None
    trace: bool | None = None
    fuse_kernels: bool | None = None
    cpu: str | None = None
    schedule: Any = None
    tune: Any = None
    mesh: Any = None
    shard: Any = None
    freeze: bool | None = None

    def __post_init__(self) -> None:
        chip, plain = chip_for(self.target), dict[str, Any]()
        if chip is not None:
            plain["target"] = chip.name if TARGETS.get(chip.name) == chip else chip.to_json()
            if given := [name for name in self.to_json() if name in FOR_THE_CPU]:
                raise OptionError(f"{given[0]} is for the CPU, and the target is a card")
        elif given := [
            name
            for name in self.to_json()
            if name not in ("target", "threads", "weight_dtype", "mesh", "freeze", *FOR_THE_CPU)
        ]:
            raise OptionError(f"{given[0]} is for a card, and the target is the CPU")
        if (threads := self.threads) is not None:
            if isinstance(threads, bool) or not isinstance(threads, Integral) or not 0 < threads <= MOST_THREADS:
                raise OptionError(f"threads must be a whole number from 1 to {MOST_THREADS}, not {threads!r}")
            plain["threads"] = int(threads)
        choices = PRECISIONS | _CHOICES | ({} if chip else {"weight_dtype": CPU_WEIGHT_DTYPES})
        for name, value in self.to_json().items():
            if name in PRECISIONS and isinstance(value, Mapping):
                plain[name] = {glob: _choice(name, value[glob], choices[name]) for glob in _names(name, value)}
            elif name == "const_eval" and isinstance(value, bool):
                plain[name] = "host" if value else "off"
            elif name in choices and not (name == "policy" and callable(value)):
                plain[name] = _choice(name, value, choices[name])
            elif name == "hoist":
                plain[name] = _names(name, value)
            elif name == "layouts":
                if not isinstance(value, Mapping):
                    raise OptionError(f"layouts takes a dict from names of ops to layouts, not {value!r}")
                plain[name] = {glob: _layout(value[glob]) for glob in _names(name, value)}
            elif name == "mesh":
                plain[name] = list(mesh_from(value))
            elif name == "shard":
                plain[name] = _sharding(value)
            elif name == "l1_cap":
                plain[name] = _l1_cap(value)
            elif name == "solver_seconds":
                plain[name] = _amount(name, value, "a time above 0")
            elif name == "tune":
                plain[name] = value and DEFAULT_BUDGET if isinstance(value, bool) else seconds_of(name, value)
            elif name == "schedule":
                if not isinstance(value, str | os.PathLike):
                    raise OptionError(f"schedule takes a file's path or its text, not {type(value).__name__}")
                plain[name] = os.fsdecode(value)
        vars(self).update(plain)
        if self.shard is not None and self.mesh_shape == ONE_CHIP and self.mesh is None:
            raise OptionError('shard needs several chips: give the target "n300", or a mesh such as (1, 2)')

    @property
    def chip(self) -> Chip | None:
        """What one chip offers a plan. The collectives that have run keep their semaphores in L1."""
        chip = chip_for(self.target)
        is_alone = chip is None or self.mesh_shape == ONE_CHIP
        return chip if chip is None or is_alone else replace(chip, l1_bytes=chip.l1_bytes - _SEMAPHORE_BYTES)

    @property
    def mesh_shape(self) -> Mesh:
        board = MESH_BOARDS.get(self.target) if isinstance(self.target, str) else None
        return mesh_from(self.mesh) if self.mesh else board[1] if board else ONE_CHIP

    def to_json(self) -> dict[str, Any]:
        """The options that were given."""
        return {field.name: value for field in fields(self) if (value := getattr(self, field.name)) is not None}


OPTION_NAMES = tuple(field.name for field in fields(Options))


def options_from(keywords: Mapping[str, Any]) -> Options:
    if unknown := sorted(set(keywords) - set(OPTION_NAMES)):
        raise OptionError(f"there is no option {', '.join(unknown)}; the options are: {', '.join(OPTION_NAMES)}")
    return Options(**keywords)

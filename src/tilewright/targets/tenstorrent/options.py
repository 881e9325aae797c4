"""What a user may ask for a Tenstorrent card."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import attrs

from tilewright.errors import OptionError, warn
from tilewright.ir.chips import MESH_BOARDS, TARGETS, Chip, chip_for
from tilewright.options import (
    MESH,
    ONE_CHIP,
    SWITCH,
    ByPath,
    Group,
    Kind,
    Mesh,
    Options,
    amount,
    by_path,
    choice,
    from_globs,
    option,
    paths,
)

_SEMAPHORE_BYTES = 16 << 10  # each distinct collective keeps up to 128
_COUNT = r"[1-9]\d{0,5}"
_LAYOUT = rf"dram|l1|(height|width)_sharded(:{_COUNT})?|block_sharded(:{_COUNT}x{_COUNT})?"
_LAYOUTS = "dram, l1, height_sharded[:CORES], width_sharded[:CORES] or block_sharded[:ROWSxCOLUMNS]"
_WHERE, _POLICIES = choice("host", "device", "off"), choice("auto", "dram", "greedy", "breadth-first", "optimal")


def _board(_: str, given: Any) -> Any:
    chip = chip_for(given)
    return chip.name if TARGETS.get(chip.name) == chip else chip.to_json()


def _const_eval(name: str, given: Any) -> Any:
    return ("host" if given else "off") if isinstance(given, bool) else _WHERE.convert(name, given)


def _policy(name: str, given: Any) -> Any:
    return given if callable(given) else _POLICIES.convert(name, given)


def _l1_cap(name: str, given: Any) -> float:
    cap = amount(name, given, meaning := "a share of L1 above 0 and up to 1, or at least 1,024 bytes")
    if 1 < cap < 1024:
        raise OptionError(f"{name} must be {meaning}, not {given!r}")
    return cap


def _layouts(name: str, given: Any) -> dict[str, str]:
    if not isinstance(given, Mapping):
        raise OptionError(f"layouts takes a dict from names of ops to layouts, not {given!r}")
    for layout in (x for x in given.values() if not isinstance(x, str) or not re.fullmatch(_LAYOUT, x.lower())):
        raise OptionError(f"a layout is {_LAYOUTS}, not {layout!r}")
    return {glob: given[glob].lower() for glob in paths(name, given)}


def _layout_flags(values: list[str]) -> dict[str, str]:
    return {name or "*": layout for name, _, layout in (each.rpartition("=") for each in values)}


def _shard(name: str, given: Any) -> Any:
    def along_one_axis(way: Any) -> Any:
        if isinstance(way, Mapping):
            return {glob: choice("tensor", "none").convert(name, way[glob] or "none") for glob in paths(name, way)}
        return choice("batch", "tensor", "none").convert(name, way or "none")

    if isinstance(given, list | tuple) and len(given) != 2:
        raise OptionError(f"shard takes one way, or one for the mesh's rows and one for its columns, not {given!r}")
    return list(map(along_one_axis, given)) if isinstance(given, list | tuple) else along_one_axis(given)


def _shard_flags(values: list[str]) -> Any:
    """The globs are for each axis that is shared by tensor."""
    given = from_globs(values)
    globs = given if isinstance(given, dict) else {"*": given}
    if len(ways := str(globs.get("*")).split(",")) == 1:
        return given
    return [globs | {"*": way} if way == "tensor" and len(globs) > 1 else way for way in ways]


def _precision(meaning: str, *choices: Any) -> Any:
    return option(Group.PRECISION, by_path(choice(*choices)), choices[0], meaning)


_NAMES = Kind("Names of ops, or globs on module paths", paths, list[str], list, "NAME")
_CAP = Kind("A share up to 1, or bytes", _l1_cap, float)
_SECONDS = Kind("Seconds", lambda name, given: amount(name, given, "a time above 0"), float)
_PLACES = Kind(f"A dict from names of ops to {_LAYOUTS}", _layouts, list[str], _layout_flags, "NAME=LAYOUT")
_WAYS = Kind(
    "`batch`, `tensor`, `none`, a pair of them, or a dict by path", _shard, list[str], _shard_flags, "[GLOB=]WAY"
)


@attrs.frozen(kw_only=True, slots=False)
class CardOptions(Options):
    target: Any = option(Group.TARGET, Kind("A board or a chip description", _board), "n150", "The card.")
    weight_dtype: ByPath = _precision(
        "The format of the weights of products and convolutions.", "bf16", "bfp8", "bfp4", "f32"
    )
    activation_dtype: ByPath = _precision("The format of all other floats that need not be exact.", "bf16", "f32")
    math_fidelity: ByPath = _precision("The multiplier's phases, from four to one.", "hifi4", "hifi3", "hifi2", "lofi")
    fp32_accumulation: ByPath = _precision("Whether sums run in f32, or else in bf16.", True, False)
    mesh: Any = option(Group.TARGET, MESH, None, "The chips: by default the board's, or those of an MLIR file.")
    shard: Any = option(Group.TARGET, _WAYS, None, "How the chips of a mesh share the model.")
    hoist: Any = option(Group.TARGET, _NAMES, None, "Ops for the host to run.")
    const_eval: str = option(Group.TARGET, _WHERE._replace(convert=_const_eval), "host", "Where weights are prepared.")
    fuse_kernels: bool = option(Group.TARGET, SWITCH, False, "Generates a kernel for each chain of elementwise ops.")
    trace: bool = option(Group.TARGET, SWITCH, False, "Captures each run of device ops once, and replays it.")
    policy: Any = option(Group.SEARCH, _POLICIES._replace(convert=_policy), "auto", "What plans L1; or a function.")
    l1_cap: float | None = option(Group.SEARCH, _CAP, None, "The most of a core's L1 that a plan may use.")
    layouts: Any = option(Group.SEARCH, _PLACES, None, "Where the results of those ops are to lie.")
    solver_seconds: float = option(Group.SEARCH, _SECONDS, 10.0, "How long the policy `optimal` may search.")
    device: str | None = option(Group.RUN, choice("sim", "ttnn"), None, "What runs a call: by default, a card if any.")

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.shard is not None and self.mesh_shape == ONE_CHIP and self.mesh is None:
            raise OptionError('shard needs several chips: give the target "n300", or a mesh such as (1, 2)')

    @cached_property
    def chip(self) -> Chip:
        """What one chip offers a plan. The collectives that have run keep their semaphores in L1."""
        chip = chip_for(self.target)
        return chip if self.mesh_shape == ONE_CHIP else replace(chip, l1_bytes=chip.l1_bytes - _SEMAPHORE_BYTES)

    @property
    def mesh_shape(self) -> Mesh:
        board = MESH_BOARDS.get(self.target) if isinstance(self.target, str) else None
        return board[1] if board and not self.mesh else super().mesh_shape

    def to_save(self) -> dict[str, Any]:
        if callable(self.policy):
            warn('a saved program holds no code, so "auto" will plan it when it is loaded')
            return self.replace(policy=None).to_save()
        return super().to_save()

    def check_generator(self) -> None:
        super().check_generator()
        if self.shard is not None or self.mesh_shape != ONE_CHIP:
            raise OptionError("a generator is for one chip; on a board of several, give mesh=(1, 1)")

    def check_step(self, *, has_memory_budget: bool) -> None:
        if any(
            way not in (None, "batch", "none") for way in (self.shard if isinstance(self.shard, list) else [self.shard])
        ):
            raise OptionError('a step is sharded only by "batch", with every chip keeping all the parameters')
        if has_memory_budget and (self.policy not in ("auto", "dram") or self.trace):
            raise OptionError(
                'a memory_budget fixes the order of the ops, so it takes no trace, and only the policy "auto" or "dram"'
            )

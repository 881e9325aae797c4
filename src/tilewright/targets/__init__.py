"""The registry of targets. docs/contributing.md shows how a package adds one."""

from collections.abc import Iterator, Mapping
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from tilewright.errors import OptionError
from tilewright.options import Options
from tilewright.targets.interface import Artifact, Device, Target

__all__ = ["Artifact", "Device", "Target", "every_option", "options_from", "target_for", "targets"]

_GROUP = "tilewright.targets"
_BUILT_IN = {"cpu": "tilewright.targets.cpu.target:Cpu"}
_BUILT_IN |= dict.fromkeys(("n150", "p150", "n300"), "tilewright.targets.tenstorrent.target:Tenstorrent")
_BUILT_IN["cuda"] = "tilewright.targets.cuda.target:Cuda"
_BUILT_IN |= {"vulkan": "tilewright.targets.vulkan.target:Vulkan", "amdgpu": "tilewright.targets.amdgpu.target:Amdgpu"}

_BUILT_IN |= {"openmp": "tilewright.targets.cpp.target:OpenMP", "raja": "tilewright.targets.cpp.target:Raja"}
_BUILT_IN["verilog"] = "tilewright.targets.verilog.target:Verilog"


@cache
def _load(place: str) -> Target:
    try:
        kind = EntryPoint("", place, _GROUP).load()
    except Exception as error:  # another package's code
        raise OptionError(f"the target {place} cannot be loaded: {type(error).__name__}: {error}") from error
    if not (isinstance(kind, type) and issubclass(kind, Target)):
        raise OptionError(f"the target {place} must be a subclass of tilewright.targets.Target")
    return kind()


def _places() -> dict[str, str]:
    return _BUILT_IN | {each.name: each.value for each in entry_points(group=_GROUP) if each.name not in _BUILT_IN}


def targets() -> Iterator[tuple[str, Target]]:
    """Every target once, with the first of its names. One that cannot be loaded is skipped: `target_for` says why."""
    seen = set()
    for name, place in _places().items():
        try:
            if place not in seen:
                seen.add(place)
                yield name, _load(place)
        except OptionError:
            continue


def target_for(given: Any) -> Target:
    """From the option ``target``: a name, or anything else that a target takes to describe itself."""
    if isinstance(given, str) and given in _BUILT_IN:
        return _load(_BUILT_IN[given])
    for target in map(_load, _BUILT_IN.values()):
        if target.is_described_by(given):
            return target
    if not isinstance(given, str) or given not in (places := _places()):
        known = f"{', '.join(_places())}, or a chip description in a .json file"
        raise OptionError(f"there is no target {given!r}; the targets are: {known}")
    return _load(places[given])


@cache
def every_option() -> dict[str, list[Target]]:
    """Maps the name of every option to the targets that take it."""
    found: dict[str, list[Target]] = {}
    for _, target in targets():
        for name in target.options.declarations():
            found.setdefault(name, []).append(target)
    return found


def options_from(keywords: Mapping[str, Any]) -> Options:
    target = target_for(keywords.get("target", "cpu"))
    own = target.options.declarations()
    for name in (name for name in keywords if name not in own):
        if name not in (known := every_option()):
            raise OptionError(f"there is no option {name}; the options are: {', '.join(known)}")
        if keywords[name] is not None:
            titles = dict.fromkeys(each.title for each in known[name])
            raise OptionError(f"{name} is for {' or '.join(titles)}, and the target is {target.title}")
    return target.options(**{name: value for name, value in keywords.items() if name in own})

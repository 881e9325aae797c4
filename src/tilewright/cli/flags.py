"""The arguments that the commands share."""

import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from tilewright.dtypes import Shape
from tilewright.errors import OptionError
from tilewright.ir.chips import TARGETS, chip_for
from tilewright.options import CPU_WEIGHT_DTYPES, CPUS, DEFAULT_ITERATIONS, MOST_THREADS, POLICIES, PRECISIONS

_FLAGS = {"true": True, "false": False}


def parse_shape(text: str | None) -> Shape | None:
    if text is not None and not re.fullmatch(r"[1-9]\d*(\s*[x×,]\s*[1-9]\d*)*", text):
        raise typer.BadParameter(f"{text!r} is not a shape, such as 1x128", param_hint="--shape")
    return None if text is None else tuple(map(int, re.findall(r"\d+", text)))


SourceName = Annotated[
    str, typer.Argument(metavar="SOURCE", help="A .mlir, .pt2 or .tw file, file.py:function, or hf:NAME.")
]
ShapeText = Annotated[str | None, typer.Option("--shape", help="The input's shape for an hf: source, such as 4x64.")]
Json = Annotated[bool, typer.Option("--json", help="Print the results as JSON.")]


def known_target(name: str | None) -> str | None:
    try:
        chip_for("cpu" if name is None else name)
    except OptionError as error:
        raise typer.BadParameter(str(error)) from None
    return name


def _by_path(name: str, what: str) -> tuple[Any, None]:
    choices = ", ".join(str(each).lower() for each in PRECISIONS[name])
    return Annotated[list[str] | None, typer.Option(metavar="[GLOB=]VALUE", help=f"{what}: {choices}.")], None


# The keywords of `tilewright.compile`, with their defaults.
_KEYWORDS: dict[str, tuple[Any, Any]] = {
    "target": (
        Annotated[str | None, typer.Option(callback=known_target, help=f"cpu, {', '.join(TARGETS)} or a .json file.")],
        "cpu",
    ),
    "threads": (
        Annotated[
            int | None,
            typer.Option(min=1, max=MOST_THREADS, help="Threads for one call; by default, the usable cores."),
        ],
        None,
    ),
    "freeze": (
        Annotated[bool | None, typer.Option("--freeze", help="Copy the weights once, and check nothing at a call.")],
        None,
    ),
    "entry": (Annotated[str | None, typer.Option(help="The function to take from an MLIR file.")], None),
    "max_iterations": (
        Annotated[
            int, typer.Option(min=1, help="How often a while loop of an MLIR file may run before the call fails.")
        ],
        DEFAULT_ITERATIONS,
    ),
    "device": (Annotated[str | None, typer.Option(help="ttnn or sim; by default, a card if there is one.")], None),
    "weight_dtype": _by_path(
        "weight_dtype", f"The format of the weights; on the CPU {', '.join(CPU_WEIGHT_DTYPES)}, and on a card"
    ),
    "activation_dtype": _by_path("activation_dtype", "The format of its activations"),
    "math_fidelity": _by_path("math_fidelity", "The phases of its multiplier"),
    "fp32_accumulation": _by_path("fp32_accumulation", "Whether it sums in f32"),
    "hoist": (
        Annotated[list[str] | None, typer.Option(metavar="NAME", help="An op or a module path for the host to run.")],
        None,
    ),
    "const_eval": (Annotated[str | None, typer.Option(help="Where weights are prepared: host, device or off.")], None),
    "policy": (Annotated[str | None, typer.Option(help=f"What plans L1: {', '.join(POLICIES)}.")], None),
    "l1_cap": (Annotated[float | None, typer.Option(help="The most of a core's L1 to use: a share, or bytes.")], None),
    "layouts": (
        Annotated[
            list[str] | None,
            typer.Option(metavar="NAME=LAYOUT", help="Where an op's result lives, such as l1 or block_sharded:4x4."),
        ],
        None,
    ),
    "solver_seconds": (Annotated[float | None, typer.Option(help="How long the policy optimal may search.")], None),
    "trace": (
        Annotated[bool | None, typer.Option("--trace", help="Capture the device ops once, and replay them.")],
        None,
    ),
    "fuse_kernels": (
        Annotated[bool | None, typer.Option("--fuse-kernels", help="Generate kernels for chains of elementwise ops.")],
        None,
    ),
    "mesh": (Annotated[str | None, typer.Option(metavar="ROWSxCOLUMNS", help="The mesh of chips.")], None),
    "shard": (
        Annotated[
            list[str] | None,
            typer.Option(metavar="[GLOB=]WAY", help="How chips share the model: batch, tensor or batch,tensor."),
        ],
        None,
    ),
    "cpu": (Annotated[str | None, typer.Option(help=f"The CPU to compile for: {', '.join(CPUS)}.")], None),
    "schedule": (
        Annotated[Path | None, typer.Option(metavar="FILE", help="Schedules, as --emit schedule prints them.")],
        None,
    ),
    "tune": (
        Annotated[str | None, typer.Option(metavar="TIME", help="Tune for so long; 'false' ignores stored results.")],
        None,
    ),
}


def _per_path(values: list[str]) -> Any:
    """A value with no glob is for the whole model, and those with globs override it."""
    pairs = sorted((value.rpartition("=") for value in values), key=lambda parts: bool(parts[1]))
    chosen = {glob or "*": _FLAGS.get(value.lower(), value) for glob, _, value in pairs}
    return chosen["*"] if list(chosen) == ["*"] else chosen


def _sharding(values: list[str]) -> Any:
    """The globs are for each axis that is shared by tensor."""
    given = _per_path(values)
    by_path = given if isinstance(given, dict) else {"*": given}
    ways = str(by_path.get("*")).split(",")
    if len(ways) == 1:
        return given
    return [by_path | {"*": way} if way == "tensor" and len(by_path) > 1 else way for way in ways]


def with_keywords(**defaults: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command a flag for each keyword of `tilewright.compile`. It gets them as one dict, ``keywords``."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def parsed(**given: Any) -> None:
            keywords = {name: given.pop(name) for name in _KEYWORDS}
            keywords |= {name: _per_path(keywords[name]) for name in PRECISIONS if keywords[name]}
            keywords["tune"] = _FLAGS.get(str(keywords["tune"]).lower(), keywords["tune"])
            keywords["shard"] = keywords["shard"] and _sharding(keywords["shard"])
            if keywords["layouts"]:
                pairs = (each.rpartition("=") for each in keywords["layouts"])
                keywords["layouts"] = {name or "*": layout for name, _, layout in pairs}
            command(**given, keywords={name: value for name, value in keywords.items() if value not in (None, [])})

        own = [each for each in inspect.signature(command).parameters.values() if each.name != "keywords"]
        added = [
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, annotation=kind, default=defaults.get(name, default)
            )
            for name, (kind, default) in _KEYWORDS.items()
        ]
        parsed.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        parsed.__annotations__ = {each.name: each.annotation for each in (*own, *added)}
        return parsed

    return decorate

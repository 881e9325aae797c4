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
from tilewright.options import Declaration
from tilewright.targets import Target, every_option, options_from, target_for


def parse_shape(text: str | None) -> Shape | None:
    if text is not None and not re.fullmatch(r"[1-9]\d*(\s*[x×,]\s*[1-9]\d*)*", text):
        raise typer.BadParameter(f"{text!r} is not a shape, such as 1x128", param_hint="--shape")
    return None if text is None else tuple(map(int, re.findall(r"\d+", text)))


SourceName = Annotated[
    str, typer.Argument(metavar="SOURCE", help="A .mlir, .pt2 or .tw file, file.py:function, or hf:NAME.")
]
ShapeText = Annotated[str | None, typer.Option("--shape", help="The input's shape for an hf: source, such as 4x64.")]
InputFiles = Annotated[
    list[Path] | None,
    typer.Option("--input", "-i", help="A .npy, .npz, .mtx or .safetensors file of inputs. May be repeated."),
]
Json = Annotated[bool, typer.Option("--json", help="Print the results as JSON.")]


def known_target(name: str | None) -> str | None:
    try:
        options_from({"target": "cpu" if name is None else name})
    except OptionError as error:
        raise typer.BadParameter(str(error)) from None
    return name


def require_target(given: Any, ability: str, purpose: str) -> None:
    """``ability`` is a flag of `Target` that the command needs."""
    if not getattr(target := target_for(given), ability):
        raise typer.BadParameter(f"{purpose}, which {target.title} does not offer", param_hint="--target")


def _help(name: str, takers: list[Target]) -> str:
    def described(each: Declaration) -> str:
        return f"{each.meaning} {each.kind.values}." if each.kind.flag is not bool else each.meaning

    texts = {described(target.options.declarations()[name]): target.title for target in takers}
    is_common = len(texts) == 1 and len(takers) > 1
    return " ".join(text if is_common else f"For {title}: {text}" for text, title in texts.items()).replace("`", "")


def _flag(name: str, takers: list[Target]) -> inspect.Parameter:
    kind = takers[0].options.declarations()[name].kind
    (least, most), names = kind.bounds, [f"--{name.replace('_', '-')}"]
    settings: dict[str, Any] = {"help": _help(name, takers), "metavar": kind.metavar, "min": least, "max": most}
    if name == "target":
        settings |= {
            "help": "cpu (the default), cuda, vulkan, amdgpu, openmp, raja, verilog, n150, p150, n300 or a .json file.",
            "callback": known_target,
        }
    annotation = Annotated[kind.flag | None, typer.Option(*names, **settings)]  # type: ignore[name-defined]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=None)


def with_keywords(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command a flag for each option of each target. It gets those that are given as a dict, ``keywords``."""
    options = every_option()

    @functools.wraps(command)
    def parsed(**given: Any) -> None:
        flags = {name: value for name in options if (value := given.pop(name)) not in (None, [])}
        kinds = {name: options[name][0].options.declarations()[name].kind for name in flags}
        command(**given, keywords={name: kinds[name].from_flag(value) for name, value in flags.items()})

    own = [each for each in inspect.signature(command).parameters.values() if each.name != "keywords"]
    parameters = [*own, *map(_flag, options, options.values())]
    parsed.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    parsed.__annotations__ = {each.name: each.annotation for each in parameters}
    return parsed

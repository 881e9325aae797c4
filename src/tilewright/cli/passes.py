"""From the flags of ``tilewright opt`` to the passes that they name, with their parameters."""

import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from typing import Any, get_origin

from tilewright.errors import OptionError
from tilewright.ir.passes import PASSES, Pass
from tilewright.options import Options, from_word
from tilewright.targets import every_option, options_from, target_for, targets


def every_pass() -> dict[str, type[Pass]]:
    """In the order of the targets' pipelines. Asking a target for its passes is what defines them."""
    listed = [each.name for name, target in targets() for each in target.passes(options_from({"target": name}))]
    return {name: PASSES[name] for name in (*listed, *PASSES)}


def in_pipeline(text: str) -> Iterator[str]:
    """The passes of ``builtin.module(a, func.func(b{key=value}))``, or of ``a,b``, as flags spell them."""
    if text.count("(") != text.count(")"):
        raise OptionError("the brackets of --pass-pipeline do not match")
    for name, settings in re.findall(r"([^\s,(){}]+)(?:\{([^{}]*)\})?", text):
        if name not in ("builtin.module", "func.func", "any"):
            yield f"{name}={settings}" if settings else name


def _typed(name: str, kind: Any, text: Any) -> Any:
    """A setting with no value is a switch that is on."""
    if not isinstance(text, str):
        return text
    value = from_word(text or "true") if kind is bool else text
    if kind is bool and not isinstance(value, bool):
        raise OptionError(f"{name} must be true or false, not {text!r}")
    try:
        return kind(value)
    except ValueError:
        raise OptionError(f"{name} must be a number, not {text!r}") from None


def _as_keyword(name: str, text: Any) -> Any:
    if name not in every_option() or not isinstance(text, str):
        return text
    kind = every_option()[name][0].options.declarations()[name].kind
    return kind.from_flag(text.split(";") if get_origin(kind.flag) is list else _typed(name, kind.flag, text))


def pass_for(flag: str, keywords: Mapping[str, Any]) -> tuple[Pass, Options]:
    """The pass as its target's pipeline would have it, and that target's options.

    The settings after its name are its own parameters, or else options of the target.
    """
    name, _, text = flag.partition("=")
    if name not in (known := every_pass()):
        raise OptionError(f"there is no pass or option {name}; the passes are: {', '.join(known)}")
    given = known[name].keywords({key: value for key, _, value in (each.partition("=") for each in shlex.split(text))})
    plain = {each.name: each.type for each in fields(known[name]) if each.type in (bool, int, float, str)}
    own = {key: _typed(key, plain[key], given.pop(key)) for key in given.keys() & plain.keys() - every_option().keys()}
    for key in given.keys() & keywords.keys() - {"target"}:
        if options_from({key: given[key]}) != options_from({key: keywords[key]}):
            raise OptionError(f"--{key} differs from that of the pass {name}")
    keywords = {**keywords, **{key: _as_keyword(key, value) for key, value in given.items()}}
    for each in [keywords["target"]] if "target" in keywords else (first for first, _ in targets()):
        if any(found.name == name for found in target_for(each).passes(options_from({"target": each}))):
            options = options_from({**keywords, "target": each})
            found = next(found for found in target_for(each).passes(options) if found.name == name)
            return replace(found, **{"enabled": True} | own), options
    try:
        return known[name](**own), options_from(keywords)
    except TypeError:
        raise OptionError(
            f"the pass {name} is not in this target's pipeline, which would give it its parameters"
        ) from None

"""The actions of the first stage: each pass that may run, with each setting of its knobs."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product, takewhile
from typing import NamedTuple

from tilewright.ir.passes import PASSES, Pass, Stage
from tilewright.loops.choose_schedules import ChooseSchedules


class Move(NamedTuple):
    #: As a flag of ``tilewright opt`` would spell it.
    name: str
    run: Pass
    #: Whether the target's pipeline has it, with these settings.
    is_default: bool


def _in_pipeline(pipeline: Sequence[Stage]) -> list[Pass]:
    """A pass that is switched off trades accuracy for speed, and so is not the agent's to switch on."""
    passes = [each for stage in pipeline for each in stage.passes if each.enabled]
    return passes[: len(list(takewhile(lambda each: not isinstance(each, ChooseSchedules), passes))) + 1]


def _from_users() -> Iterator[Pass]:
    """Ours get their parameters from a pipeline. One that is defined elsewhere joins if it needs none."""
    for kind in (each for each in PASSES.values() if not each.__module__.startswith("tilewright.")):
        with suppress(TypeError):
            yield kind()


def moves_in(pipeline: Sequence[Stage]) -> list[Move]:
    """In the pipeline's order, as far as the choice of schedules."""
    ours, moves = _in_pipeline(pipeline), dict[str, Move]()
    for each in (*ours, *_from_users()):
        for values in product(*(knobs := each.knobs()).values()):
            settings = dict(zip(knobs, values, strict=True))
            spelled = " ".join(f"{key}={value}".replace("_", "-").lower() for key, value in settings.items())
            is_default = each in ours and all(getattr(each, key) == value for key, value in settings.items())
            name = "=".join(filter(None, [each.name, spelled]))
            moves.setdefault(name, Move(name, replace(each, **settings), is_default))
    return list(moves.values())

"""The tuning problem that a schedule states: its knobs, its constraints, and its transforms once the knobs are set."""

from collections.abc import Iterator, Mapping
from typing import Any

from tilewright.ir import schedule
from tilewright.ir.definition import INT64, TableOp
from tilewright.ir.diagnostics import blaming
from tilewright.ir.parameters import evaluate, knobs_in

Point = Mapping[str, int]
_TEXTS, _LISTS = ("name", "holds", "because"), ("choices", "order")


def _settings(op: Any, point: Point) -> dict[str, Any]:
    if not op.name.startswith("schedule.") or not isinstance(op, TableOp):
        raise ValueError("is not a transform")
    if missing := [key for key, setting in op.SETTINGS.items() if setting.required and key not in op.properties]:
        raise ValueError(f"needs its {missing[0]}")
    settings = op.settings
    for key in (key for key in settings if key in op.properties):
        if isinstance(settings[key], str) and op.SETTINGS[key].encode is schedule.FORMULA.encode:
            settings[key] = evaluate(settings[key], point)
        kind, what = (str, "text") if key in _TEXTS else (tuple, "a list") if key in _LISTS else (int, "a number")
        if not isinstance(settings[key], kind):
            raise ValueError(f"takes {what} for its {key}, not {settings[key]!r}")
    return settings


def transforms(sequence: schedule.Sequence, changed: Point | None = None) -> Iterator[tuple[TableOp, dict[str, Any]]]:
    """Each transform with its formulas evaluated, for the knobs' own values or for ``changed`` ones."""
    point: dict[str, int] = {}
    for op in sequence.body.block.ops:
        with blaming(op.name, op.location):
            settings = _settings(op, point)
            if isinstance(op, schedule.Knob):
                if (name := settings["name"]) in point:
                    raise ValueError(f"defines {name} a second time")
                point[name] = (changed or {}).get(name, settings["value"])
            elif isinstance(op, schedule.Constraint) and not evaluate(holds := settings["holds"], point):
                values = ", ".join(f"{name} = {point[name]}" for name in knobs_in(holds) if name in point)
                raise ValueError(
                    ": ".join(filter(None, [f"{holds} is broken by {values or 'any knobs'}", settings["because"]]))
                )
        if not isinstance(op, schedule.Knob | schedule.Constraint):
            yield op, settings


def _knobs(sequence: schedule.Sequence) -> list[TableOp]:
    return [op for op in sequence.body.block.ops if isinstance(op, schedule.Knob)]


def values_of(sequence: schedule.Sequence) -> dict[str, int]:
    return {op.settings["name"]: op.settings["value"] for op in _knobs(sequence)}


def choices_of(sequence: schedule.Sequence) -> dict[str, list[int]]:
    """A knob's own value is always among its choices."""
    return {op.settings["name"]: sorted({op.settings["value"], *op.settings["choices"]}) for op in _knobs(sequence)}


def knobs_with(sequence: schedule.Sequence, name: str) -> list[str]:
    """The other knobs in the constraints that this one is in."""
    ops = (op for op in sequence.body.block.ops if isinstance(op, schedule.Constraint))
    sets = (knobs_in(op.settings["holds"]) for op in ops)
    return sorted(
        {other for names in sets if name in names for other in names if other in values_of(sequence)} - {name}
    )


def with_values(sequence: schedule.Sequence, point: Point) -> schedule.Sequence:
    for op in _knobs(copy := sequence.clone()):
        op.properties["value"] = INT64.encode(point.get(op.settings["name"], op.settings["value"]))
    return copy

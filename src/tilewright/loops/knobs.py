"""The tuning problem that a schedule states: its knobs, its constraints, and its transforms once the knobs are set."""

from collections.abc import Iterator, Mapping
from typing import Any

from tilewright.ir import schedule
from tilewright.ir.definition import INT64, TableOp
from tilewright.ir.diagnostics import blaming
from tilewright.ir.parameters.dialect import EXPRESSION, Define, symbols_in
from tilewright.ir.parameters.evaluator import Evaluator
from tilewright.ir.parameters.expression import SYMBOL, Expression, parse

Point = Mapping[str, int]
_TEXTS, _LISTS = ("name", "because"), ("choices", "order")
_FORMULAS = (schedule.FORMULA.encode, EXPRESSION.encode)


def formula_of(op: TableOp, key: str) -> Any:
    """In an op's generic form it may be a string."""
    value = op.plain_settings[key]
    return parse(value) if isinstance(value, str) and op.SETTINGS[key].encode in _FORMULAS else value


def _settings(op: Any, evaluate: Evaluator) -> dict[str, Any]:
    if not op.name.startswith("schedule.") or not isinstance(op, TableOp):
        raise ValueError("is not a transform")
    if missing := [key for key, setting in op.SETTINGS.items() if setting.required and key not in op.properties]:
        raise ValueError(f"needs its {missing[0]}")
    settings = op.plain_settings
    for key in (key for key in settings if key in op.properties):
        if isinstance(formula := formula_of(op, key), Expression):
            settings[key] = evaluate(formula)
        kind, what = (str, "text") if key in _TEXTS else (tuple, "a list") if key in _LISTS else (int, "a number")
        if not isinstance(settings[key], kind):
            raise ValueError(f"takes {what} for its {key}, not {settings[key]!r}")
    return settings


def transforms(sequence: schedule.Sequence, changed: Point | None = None) -> Iterator[tuple[TableOp, dict[str, Any]]]:
    """Each transform with its formulas evaluated, for the knobs' own values or for ``changed`` ones."""
    point, symbols = dict[str, int](), symbols_in(sequence.body.block.ops)
    evaluate: Evaluator | None = None
    for op in (op for op in sequence.body.block.ops if not isinstance(op, Define)):
        with blaming(op.name, op.location):
            if isinstance(op, schedule.Knob):
                settings, evaluate = _settings(op, Evaluator({})), None
                if (name := settings["name"]) in point:
                    raise ValueError(f"defines {name} a second time")
                point[name] = (changed or {}).get(name, settings["value"])
                continue
            settings = _settings(op, evaluate := evaluate or Evaluator(point, symbols))
            if isinstance(op, schedule.Constraint) and not settings["holds"]:
                holds = formula_of(op, "holds")
                values = ", ".join(f"{name} = {point[name]}" for name in knobs_in(holds, symbols) if name in point)
                broken = f"{holds.text} is broken by {values or 'any knobs'}"
                raise ValueError(": ".join(filter(None, [broken, settings["because"]])))
        if not isinstance(op, schedule.Constraint):
            yield op, settings


def knobs_in(formula: Expression, symbols: Mapping[str, Expression]) -> list[str]:
    """The knobs in it, and in the symbols that it reaches."""
    reached = [formula]
    for each in reached:
        reached += (symbols[name] for name in each.names(SYMBOL) if symbols.get(name, each) not in reached)
    return sorted({name for each in reached for name in each.names()})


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
    sets = (knobs_in(formula_of(op, "holds"), symbols_in(sequence.body.block.ops)) for op in ops)
    return sorted(
        {other for names in sets if name in names for other in names if other in values_of(sequence)} - {name}
    )


def with_values(sequence: schedule.Sequence, point: Point) -> schedule.Sequence:
    for op in _knobs(copy := sequence.clone()):
        op.properties["value"] = INT64.encode(point.get(op.settings["name"], op.settings["value"]))
    return copy

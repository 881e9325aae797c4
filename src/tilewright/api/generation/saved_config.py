"""A generation config as JSON. Its own ``to_json_string`` turns keys into text, which spoils ``sequence_bias``."""

from typing import Any

import transformers

from tilewright.errors import UnsupportedError

_TUPLE, _PAIRS, _CLASS = "__tuple__", "__pairs__", "__class__"
_PARTS = ("WatermarkingConfig", "SynthIDTextWatermarkingConfig", "CompileConfig")


def _encode(value: Any, field: str) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [_encode(each, field) for each in value]
    if isinstance(value, tuple):
        return {_TUPLE: _encode(list(value), field)}
    if isinstance(value, dict):
        return {_PAIRS: _encode([list(pair) for pair in value.items()], field)}
    if hasattr(value, "tolist"):  # NumPy's or torch's
        return value.tolist()
    if (name := type(value).__name__) in _PARTS:
        return {_CLASS: name, "fields": _encode(value.to_dict(), field)}
    raise UnsupportedError(f"the generation config's {field} holds a {name}, which cannot be saved")


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode(each) for each in value]
    if not isinstance(value, dict):
        return value
    if _TUPLE in value:
        return tuple(_decode(value[_TUPLE]))
    if _PAIRS in value:
        return dict(_decode(value[_PAIRS]))
    if value.get(_CLASS) in _PARTS:
        return getattr(transformers, value[_CLASS])(**_decode(value["fields"]))
    return value


def config_to_json(config: Any) -> dict[str, Any]:
    given = {name: value for name, value in vars(config).items() if value is not None and not name.startswith("_")}
    return {name: _encode(value, name) for name, value in given.items()}


def config_from_json(fields: dict[str, Any]) -> Any:
    return transformers.GenerationConfig(**{name: _decode(value) for name, value in fields.items()})

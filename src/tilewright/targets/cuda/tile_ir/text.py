"""Tile IR in NVIDIA's text form, as ``tileirdisasm`` prints it. A number in an op is held as its bits."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from tilewright.dtypes import BOOL, I64, DType
from tilewright.errors import InvalidIRError
from tilewright.ir.definition import INT64, INT64_ARRAY, TEXT, settings_of
from tilewright.targets.cuda.tile_ir.ops import HINTS, OPS, ROWS, WORDS, Entry, name_of
from tilewright.targets.cuda.tile_ir.types import Tile, Token, attribute, dtype_named, parse_type, type_of

_FIELD = re.compile(r"\$(\d)(\*?)|\{(\w+)\}|\b(?:T(\d)|(R))\b")
_NAME = r"%[\w#.$-]+"
_TYPE = r"token|partition_view<.*\]>>|tensor_view<.*?\]>|tile<[^ ,]*>"


def bits_of(value: Any, dtype: DType) -> int:
    return int(I64.convert(int.from_bytes(np.array(dtype.convert(value), dtype.numpy).tobytes(), "little")))


def from_bits(bits: int, dtype: DType) -> Any:
    return np.frombuffer(bits.to_bytes(8, "little", signed=True)[: dtype.bytes], dtype.numpy)[0]


def _number(bits: int, dtype: DType) -> str:
    value = from_bits(bits, dtype)
    if not dtype.is_float:
        return str(value).lower()
    return np.format_float_scientific(float(value), trim="0") if np.isfinite(value) else f"0x{bits % (1 << 64):X}"


def _read_number(text: str, dtype: DType) -> int:
    if text.startswith("0x"):
        return int(I64.convert(int(text, 16)))
    return bits_of(text == "true" if dtype is BOOL else float(text) if dtype.is_float else int(text), dtype)


class _Printer:
    def __init__(self) -> None:
        self._names: dict[SSAValue, str] = {}

    def _define(self, value: SSAValue) -> str:
        return self._names.setdefault(value, f"%{len(self._names)}")

    def _list(self, values: Sequence[SSAValue]) -> str:
        return ", ".join(self._names[value] for value in values)

    def _arguments(self, block: Block) -> str:
        return ", ".join(f"{self._define(each)}: {type_of(each)}" for each in block.args)

    def _setting(self, op: Operation, key: str) -> str:
        value = settings_of(op)[key]
        if key in ("value", "identity"):
            number = _number(value, dtype_named(element := type_of(op.results[0]).element))
            return f"{element}: {number}" if key == "value" else f"{number} : {element}"
        return ", ".join(map(str, value)) if isinstance(value, tuple) else str(value)

    def _field(self, op: Operation, field: re.Match[str]) -> str:
        operand, is_rest, key, typed, _ = field.groups()
        if operand:
            return self._list(op.operands[int(operand) : None if is_rest else int(operand) + 1])
        return self._setting(op, key) if key else str(type_of(op.operands[int(typed)] if typed else op.results[0]))

    def _view(self, op: Operation) -> str:
        view, given = type_of(op.results[0]), iter(op.operands[1:])
        shape, strides = (
            ", ".join(self._names[next(given)] if n is None else str(n) for n in sizes)
            for sizes in (view.shape, view.strides)
        )
        types = [*map(type_of, op.operands[1:2]), view]
        return (
            f"{self._list(op.operands[:1])}, shape = [{shape}], strides = [{strides}] : {' -> '.join(map(str, types))}"
        )

    def _loop(self, op: Operation) -> str:
        (counter, *carried), (low, high, step, *starts) = op.regions[0].block.args, map(self._names.get, op.operands)
        head = f"{self._define(counter)} in ({low} to {high}, step {step}) : {type_of(counter)}"
        pairs = ", ".join(f"{self._define(each)} = {start}" for each, start in zip(carried, starts, strict=True))
        return head + f" iter_values({pairs}) -> ({', '.join(str(type_of(each)) for each in carried)})" * bool(carried)

    def _rest(self, op: Operation) -> str:
        if template := ROWS[name := name_of(op)].text:
            return _FIELD.sub(lambda field: self._field(op, field), template)
        if name in ("make_tensor_view", "for"):
            return self._loop(op) if name == "for" else self._view(op)
        return f"{self._list(op.operands)} : {', '.join(str(type_of(each)) for each in op.operands)}" * bool(
            op.operands
        )

    def lines(self, block: Block, indent: str) -> Iterator[str]:
        for op in block.ops:
            results = ", ".join(map(self._define, op.results))
            line = indent + " ".join(f"{results} {'=' * bool(results)} {name_of(op)} {self._rest(op)}".split())
            if name_of(op) == "reduce":
                yield line
                line = f"{indent}({self._arguments(op.regions[0].block)})"
            yield line + " {" * bool(op.regions)
            for region in op.regions:
                yield from (*self.lines(region.block, indent + "  "), indent + "}")

    def entry(self, op: Operation) -> str:
        settings, block = settings_of(op), op.regions[0].block
        hints = ", ".join(f"{key} = {settings[key]}" for key in HINTS if key in settings)
        head = f"entry @{settings['symbol']}({self._arguments(block)})"
        head += f" optimization_hints=<{settings['arch']} = {{{hints}}}>"
        return "\n".join([head + " {", *self.lines(block, "  "), "}", ""])


def print_entry(entry: Operation) -> str:
    return _Printer().entry(entry)


@cache
def _pattern(name: str) -> re.Pattern[str]:
    def field(found: re.Match[str]) -> str:
        operand, is_rest, key, typed, _ = found.groups()
        if operand:
            return f"(?P<operand{operand}>{_NAME}{f'(?:, {_NAME})*' * bool(is_rest)})"
        choices = "|".join(map(re.escape, WORDS[key])) if key in WORDS else ".*?"
        return f"(?P<{key}>{choices})" if key else f"(?:{_TYPE})" if typed else f"(?P<type>{_TYPE})"

    template, parts, start = ROWS[name].text, [], 0
    for found in _FIELD.finditer(template):
        parts += [*map(re.escape, template[start : found.start()].split()), field(found)]
        start = found.end()
    return re.compile(" *".join([*parts, *map(re.escape, template[start:].split())]))


def _read_setting(key: str, text: str, result: Any) -> Attribute:
    if key in WORDS:
        return TEXT.encode(text)
    if key in ("value", "identity"):
        return INT64.encode(_read_number(text.split(":")[key == "value"].strip(), dtype_named(result.element)))
    return INT64_ARRAY.encode([*map(int, text.split(","))]) if key == "order" else INT64.encode(int(text))


class _Parser:
    def __init__(self, text: str) -> None:
        self._lines, self._values = enumerate(map(str.strip, text.splitlines()), 1), dict[str, SSAValue]()
        self.line = 0

    def _next(self) -> str:
        self.line, text = next(self._lines, (self.line, None))
        if text is None:
            raise ValueError("it ends too soon")
        return text or self._next()

    def _operands(self, text: str) -> list[SSAValue]:
        return [self._values[name] for name in re.findall(_NAME, text)]

    def _region(self, names: Sequence[str], types: Sequence[Any]) -> Region:
        block = Block(arg_types=map(attribute, types))
        self._values.update(zip(names, block.args, strict=True))
        while (line := self._next()) != "}":
            block.add_op(self._op(line))
        return Region(block)

    def _with_arguments(self, head: str) -> Region:
        pairs = re.findall(rf"({_NAME}): (tile<(?:ptr<\w+>|\w+)>)", head)
        return self._region([name for name, _ in pairs], [parse_type(type) for _, type in pairs])

    def _loop(self, text: str) -> Operation:
        counter, *names = re.findall(_NAME, text)
        operands = [self._values[name] for name in (*names[:3], *names[4::2])]
        types = list(map(type_of, operands))
        region = self._region([counter, *names[3::2]], types[2:])
        if not region.block.last_op or name_of(region.block.last_op) != "continue":
            region.block.add_op(OPS["continue"].create())
        return OPS["for"].create(operands=operands, result_types=[*map(attribute, types[3:])], regions=[region])

    def _by_row(self, name: str, text: str, count: int) -> Operation:
        if not (found := _pattern(name).fullmatch(text)):
            raise ValueError(f"{name} must read: {ROWS[name].text}")
        fields = found.groupdict()
        result, places = parse_type(fields.pop("type")), sorted(key for key in fields if key.startswith("operand"))
        operands = self._operands(" ".join(map(fields.pop, places)))
        types = [result, *[result if result == Tile("i32") and count == 3 else Token()] * (count - 1)]
        properties = {key: _read_setting(key, each, result) for key, each in fields.items()}
        regions = [self._with_arguments(self._next())] if name == "reduce" else []
        return OPS[name].create(
            operands=operands, result_types=[*map(attribute, types)], properties=properties, regions=regions
        )

    def _op(self, line: str) -> Operation:
        results, _, rest = line.partition(" = ") if line.startswith("%") else ("", "", line)
        name, _, text = rest.partition(" ")
        group = re.fullmatch(r"(%\w+):(\d+)", results)
        names = [f"{group[1]}#{n}" for n in range(int(group[2]))] if group else re.findall(_NAME, results)
        if ROWS[name].text:
            op = self._by_row(name, text.strip(), len(names))
        elif name == "for":
            op = self._loop(text)
        else:
            types = [attribute(parse_type(text[text.index("tensor_view<") :]))] if names else []
            op = OPS[name].create(operands=self._operands(text), result_types=types)
        self._values.update(zip(names, op.results, strict=True))
        return op

    def entry(self) -> Operation:
        if not (found := re.fullmatch(r"entry @(\w+)\((.*?)\) optimization_hints=<(\w+) = \{(.*)\}> \{", self._next())):
            raise ValueError("it must start with an entry and its hints")
        properties = {"symbol": TEXT.encode(found[1]), "arch": TEXT.encode(found[3])}
        properties |= {key: INT64.encode(int(value)) for key, value in re.findall(r"(\w+) = (\d+)", found[4])}
        return Entry.create(properties=properties, regions=[self._with_arguments(found[2])])


def parse_entry(text: str) -> Operation:
    parser = _Parser(text)
    try:
        return parser.entry()
    except (ValueError, KeyError) as error:
        reason = f"{error.args[0]} is not known" if isinstance(error, KeyError) else error
        raise InvalidIRError(f"line {parser.line} of the Tile IR: {reason}") from None

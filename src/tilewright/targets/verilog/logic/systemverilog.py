"""Prints modules as SystemVerilog. A signal gets a wire only if it has a name, is shared or is sliced."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from tilewright.targets.verilog.logic.bits import TRUE, Bits, Module
from tilewright.targets.verilog.logic.names import Names, comment

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "divu": "/", "modu": "%", "and": "&", "or": "|", "xor": "^"}
_OPERATORS |= {"shl": "<<", "shru": ">>", "eq": "==", "ult": "<"}
_LONGEST, _WIDTH = 70, 120
_HEAD = """// Made by Tilewright. The last module is the whole design.
// They share one file, and a port may be named as a keyword of C++.
/* verilator lint_off DECLFILENAME */
/* verilator lint_off SYMRSVDWORD */
"""


class _Text(NamedTuple):
    text: str
    #: Its outermost operator, if it has one.
    operator: str = ""


def bit_range(width: int) -> str:
    return f"[{width - 1}:0] " if width > 1 else ""


def _literal(value: int, width: int) -> str:
    return f"{width}'{'b' if width == 1 else 'd'}{value}" if value < 256 else f"{width}'h{value:x}"


def _wrapped(line: str) -> str:
    return textwrap.fill(line, _WIDTH, subsequent_indent=" " * 6, break_long_words=False, break_on_hyphens=False)


class _Printer:
    def __init__(self, module: Module, modules: list[str]) -> None:
        self._module, self._lines, self._late = module, list[str](), list[Bits]()
        self._names = Names([*modules, *(each.data for each in module.inputs), *module.outputs])
        self._texts = {each: _Text(each.data) for each in module.inputs}
        self._uses = Counter([*(x for each in module.signals for x in each.args), *module.outputs.values()])
        self._sliced = {each.args[0] for each in module.signals if each.op in ("extract", "sext", "table")}
        self._renamed = {x.args[0] for x in module.signals if x.op == "name" and self._uses[x.args[0]] == 1}
        #: The width of each wire, the bits of it that are read, and the wire for each output of an instance.
        self._widths, self._read = {each.data: each.width for each in module.inputs}, defaultdict[str, set[int]](set)
        self._outputs: dict[tuple[Bits, str], str] = {}

    def _use(self, x: Bits, within: str = "") -> str:
        """As an operand of that operator."""
        text, operator = self._texts[x]
        if text in self._widths:
            self._read[text].update(range(x.width))
        return f"({text})" if operator and within and not (operator == within and within in "&|^+") else text

    def _slice(self, x: Bits, low: int, width: int) -> str:
        self._read[name := self._texts[x].text].update(range(low, low + width))
        return name if width == x.width else f"{name}[{low}]" if width == 1 else f"{name}[{low + width - 1}:{low}]"

    def _declare(self, word: str, width: int, value: str = "") -> str:
        self._widths[name := self._names.fresh(word, numbered=word == "w")] = width
        self._lines.append(f"wire {bit_range(width)}{name} = {value};" if value else f"logic {bit_range(width)}{name};")
        return name

    def _expression(self, x: Bits) -> _Text:
        a, b = (*x.args, x, x)[:2]
        if x.op == "constant":
            return _Text(_literal(x.data, x.width))
        if x.op == "extract":
            return _Text(self._slice(a, x.data, x.width))
        if x.op == "concat":
            return _Text(f"{{{', '.join(map(self._use, x.args))}}}")
        if x.op == "sext" and a.width == 1:
            return _Text(f"{{{x.width}{{{self._use(a)}}}}}")
        if x.op == "sext":
            return _Text(f"{{{{{x.width - a.width}{{{self._slice(a, a.width - 1, 1)}}}}}, {self._use(a)}}}")
        if x.op == "mux":
            return _Text("{} ? {} : {}".format(*(self._use(each, "?") for each in x.args)), "?")
        if x.op == "xor" and b is x.like(-1):
            is_test = a.op == "icmp" and self._texts[a].operator == "=="
            return (
                _Text(" != ".join(self._use(each, "!=") for each in a.args), "!=")
                if is_test
                else _Text(f"~{self._use(a, '~')}")
            )
        if x.op == "mul" and a.op == b.op == "sext":  # synthesis would not see that the upper bits repeat
            return _Text(
                f"$unsigned({' * '.join(f'''{x.width}'($signed({self._use(each.args[0])}))''' for each in x.args)})"
            )
        operator = _OPERATORS[x.data if x.op == "icmp" else x.op]
        return _Text(
            f"{self._use(a, operator)} {operator} {self._use(b, operator if operator != '+' else '-')}", operator
        )

    def _table(self, x: Bits) -> str:
        name, (index,) = self._declare(x.data[0], x.width), x.args
        self._lines += ["always_comb", f"  case ({self._use(index)})"]
        entries = (
            f"{_literal(n, index.width)}: {name} = {_literal(value, x.width)};" for n, value in enumerate(x.data[1])
        )
        self._lines += [*(f"    {each}" for each in entries), f"    default: {name} = '0;", "  endcase"]
        return name

    def _instance(self, x: Bits) -> None:
        module, label = x.data
        pins = [(each, each) for each in module.timing_ports]
        pins += [(wanted.data, self._use(each)) for wanted, each in zip(module.inputs, x.args, strict=True)]
        name = self._names.fresh(label, numbered=label == module.name)
        for output, value in module.outputs.items():
            self._outputs[x, output] = self._declare(f"{name}_{output}", value.width)
            pins.append((output, self._outputs[x, output]))
        self._lines.append(f"{module.name} {name} ({', '.join(f'.{pin}({value})' for pin, value in pins)});")

    def _signal(self, x: Bits) -> None:
        if x.op == "instance":
            self._instance(x)
        elif x.op in ("register", "wire", "memory"):
            self._texts[x] = _Text(self._declare(x.data if x.op == "wire" else x.data[0], x.width))
            self._late.append(x)
        elif x.op == "output":
            self._texts[x] = _Text(self._outputs[x.args[0], x.data])
        elif x.op in ("table", "name"):
            self._texts[x] = _Text(
                self._table(x) if x.op == "table" else self._declare(x.data, x.width, self._use(x.args[0]))
            )
        elif x.op != "input":
            text = self._texts[x] = self._expression(x)
            is_shared = self._uses[x] > 1 and (text.operator or len(text.text) > _LONGEST // 3) and x.op != "constant"
            if x not in self._renamed and (x in self._sliced or is_shared or len(text.text) > _LONGEST):
                self._texts[x] = _Text(self._declare("w", x.width, text.text))

    def _drivers(self) -> Iterator[str]:
        memories: dict[object, str] = {}
        for x in self._late:
            name = self._texts[x].text
            if x.op == "wire":
                yield f"assign {name} = {self._use(x.args[0])};"
            elif x.op == "memory":
                address, enable, place, value = x.args
                if (key := (enable, place, value)) not in memories:
                    words = memories[key] = self._names.fresh("words")
                    write = f"{words}[{self._use(place)}] <= {self._use(value)}"
                    yield f"logic {bit_range(x.width)}{words} [0:{x.data[1] - 1}];"
                    yield f"always_ff @(posedge clock) if ({self._use(enable)}) {write};"
                yield f"always_ff @(posedge clock) {name} <= {memories[key]}[{self._use(address)}];"
        registers = [x for x in self._late if x.op == "register"]
        for resets in (True, False):
            if group := [x for x in registers if x.data[1] == resets]:
                yield "always_ff @(posedge clock) begin"
                for enable, alike in groupby(group, lambda x: x.args[1]):
                    moves = [f"{self._texts[x].text} <= {self._use(x.args[0])};" for x in alike]
                    if enable is not TRUE:
                        opening = f"if ({self._use(enable)})"
                        moves = (
                            [f"{opening} {moves[0]}"]
                            if len(moves) == 1
                            else [f"{opening} begin", *(f"  {x}" for x in moves), "end"]
                        )
                    yield from (f"  {each}" for each in moves)
                if resets:
                    yield from ("  if (reset) begin", *(f"    {self._texts[x].text} <= '0;" for x in group), "  end")
                yield "end"

    def _unused(self) -> Iterator[str]:
        """Lint takes a wire of this name as the place for bits that are dropped on purpose."""
        parts = []
        for name, width in self._widths.items():
            for is_read, run in groupby(range(width), self._read[name].__contains__):
                bits = list(run)
                parts += [] if is_read else [name if len(bits) == width else f"{name}[{bits[-1]}:{bits[0]}]"]
        yield from [f"wire unused = ^{{{', '.join(parts)}}};"] * bool(parts)

    def text(self) -> str:
        module = self._module
        for signal in module.signals:
            self._signal(signal)
        ports = [f"input  logic {each}" for each in module.timing_ports]
        ports += [f"input  logic {bit_range(each.width)}{each.data}" for each in module.inputs]
        ports += [f"output logic {bit_range(each.width)}{name}" for name, each in module.outputs.items()]
        body = [
            *self._lines,
            *self._drivers(),
            *(f"assign {name} = {self._use(x)};" for name, x in module.outputs.items()),
        ]
        notes = (
            comment(line) for paragraph in module.note.splitlines() for line in textwrap.wrap(paragraph, _WIDTH - 3)
        )
        head = "\n".join([*notes, f"module {module.name} (", ",\n".join(f"  {each}" for each in ports), ");"])
        return "\n".join([head, *(_wrapped(f"  {line}") for line in (*body, *self._unused())), "endmodule\n"])


def systemverilog(top: Module) -> str:
    names = [each.name for each in top.parts]
    return "\n".join([_HEAD, *(_Printer(each, names).text() for each in top.parts)])

"""Prints combinational modules as LLVM functions, whose integers may have any width.

Each takes its inputs and then an array of buffers, and returns a struct of its outputs. The signal ``read`` is an
element of one of those buffers, which all hold 64-bit words.
"""

from tilewright.targets.verilog.logic.bits import Bits, Module

_OPS = {"divu": "udiv", "modu": "urem", "shru": "lshr"}


def result_type(module: Module) -> str:
    return f"{{{', '.join(f'i{each.width}' for each in module.outputs.values())}}}"


class _Printer:
    def __init__(self, module: Module) -> None:
        self._module, self._lines, self._tables = module, list[str](), list[str]()
        self._values = {each: f"%{each.data}" for each in module.inputs}

    def _let(self, text: str) -> str:
        self._lines.append(f"  %.{len(self._lines)} = {text}")
        return f"%.{len(self._lines) - 1}"

    def _typed(self, x: Bits) -> str:
        return f"i{x.width} {self._values[x]}"

    def _resized(self, value: str, old: int, new: int) -> str:
        return value if old == new else self._let(f"{'zext' if new > old else 'trunc'} i{old} {value} to i{new}")

    def _element(self, array: str, type: str, index: Bits) -> str:
        place = self._let(
            f"getelementptr {type}, ptr {array}, i64 {self._resized(self._values[index], index.width, 64)}"
        )
        return self._let(f"load {type}, ptr {place}")

    def _value(self, x: Bits) -> str:
        type, operands = f"i{x.width}", [self._values[each] for each in x.args]
        if x.op in ("constant", "name"):
            return str(x.data) if x.op == "constant" else operands[0]
        if x.op == "extract":
            return self._resized(self._let(f"lshr {self._typed(x.args[0])}, {x.data}"), x.args[0].width, x.width)
        if x.op == "concat":
            total, below = "0", x.width
            for part, value in zip(x.args, operands, strict=True):
                below -= part.width
                moved = self._let(f"shl {type} {self._resized(value, part.width, x.width)}, {below}")
                total = self._let(f"or {type} {total}, {moved}")
            return total
        if x.op == "table":
            values = [*x.data[1], *[0] * ((1 << x.args[0].width) - len(x.data[1]))]
            name, listed = f"@{self._module.name}.{len(self._tables)}", ", ".join(f"{type} {each}" for each in values)
            self._tables.append(f"{name} = private constant [{len(values)} x {type}] [{listed}]")
            return self._element(name, type, x.args[0])
        if x.op == "read":
            buffer = self._let(f"load ptr, ptr {self._let(f'getelementptr ptr, ptr %.buffers, i64 {x.data}')}")
            return self._resized(self._element(buffer, "i64", x.args[0]), 64, x.width)
        if x.op == "instance":
            passed = ", ".join([*map(self._typed, x.args), "ptr %.buffers"])
            return self._let(f"call {result_type(x.data[0])} @{x.data[0].name}({passed})")
        if x.op == "output":
            module = x.args[0].data[0]
            return self._let(f"extractvalue {result_type(module)} {operands[0]}, {list(module.outputs).index(x.data)}")
        if x.op in ("sext", "mux"):
            listed = ", ".join(map(self._typed, x.args))
            return self._let(f"sext {listed} to {type}" if x.op == "sext" else f"select {listed}")
        value = self._let(
            f"{f'icmp {x.data}' if x.op == 'icmp' else _OPS.get(x.op, x.op)} {self._typed(x.args[0])}, {operands[1]}"
        )
        if x.op not in ("shl", "shru"):
            return value
        is_within = self._let(f"icmp ule {self._typed(x.args[1])}, {x.width - 1}")  # LLVM leaves the others undefined
        return self._let(f"select i1 {is_within}, {type} {value}, {type} 0")

    def text(self) -> str:
        module, result, type = self._module, "poison", result_type(self._module)
        for signal in module.signals:
            self._values[signal] = self._values.get(signal) or self._value(signal)
        for number, output in enumerate(module.outputs.values()):
            result = self._let(f"insertvalue {type} {result}, {self._typed(output)}, {number}")
        inputs = ", ".join([*map(self._typed, module.inputs), "ptr %.buffers"])
        head = f"define internal {type} @{module.name}({inputs}) nounwind {{"
        return "\n".join([*self._tables, head, *self._lines, f"  ret {type} {result}", "}"])


def llvm_function(module: Module) -> str:
    return _Printer(module).text()

"""Prints modules in CIRCT's hw, comb and seq dialects."""

from collections.abc import Iterator

from tilewright.targets.verilog.logic.bits import TRUE, Bits, Module, index_bits
from tilewright.targets.verilog.logic.names import Names


def _type(port: str) -> str:
    return "!seq.clock" if port == "clock" else "i1"


class _Printer:
    def __init__(self, module: Module) -> None:
        self._module, self._names = module, Names(each.data for each in module.inputs)
        self._values = {each: f"%{each.data}" for each in module.inputs}
        self._memories: dict[tuple[Bits, ...], str] = {}
        words = {x.args[0]: x.data for x in module.signals if x.op == "name"}
        for x in module.signals:
            if x.op not in ("input", "name", "wire", "output"):
                word = words.get(x) or (x.data[0] if x.op in ("register", "table", "memory") else None)
                self._values[x] = f"%{self._names.fresh(word or 'w', numbered=not word)}"

    def _of(self, x: Bits) -> str:
        if x.op == "output":
            return f"{self._values[x.args[0]]}#{list(x.args[0].data[0].outputs).index(x.data)}"
        return self._of(x.args[0]) if x.op in ("name", "wire") else self._values[x]

    def _instance(self, x: Bits, result: str) -> str:
        module, label = x.data
        pins = [f"{each}: %{each}: {_type(each)}" for each in module.timing_ports]
        pins += [
            f"{wanted.data}: {self._of(each)}: i{each.width}"
            for wanted, each in zip(module.inputs, x.args, strict=True)
        ]
        outputs = ", ".join(f"{name}: i{each.width}" for name, each in module.outputs.items())
        op = f'hw.instance "{self._names.fresh(label)}" @{module.name}({", ".join(pins)}) -> ({outputs})'
        return f"{result}:{len(module.outputs)} = {op}"

    def _memory(self, x: Bits, result: str) -> Iterator[str]:
        (address, enable, place, value), type = map(self._of, x.args), f"<{x.data[1]} x {x.width}>"
        if x.args[1:] not in self._memories:
            self._memories[x.args[1:]] = f"{result}.words"
            yield f"{result}.words = seq.firmem 1, 1, old, undefined : {type}"
            yield f"seq.firmem.write_port {result}.words[{place}] = {value}, clock %clock enable {enable} : {type}"
        yield f"{result} = seq.firmem.read_port {self._memories[x.args[1:]]}[{address}], clock %clock : {type}"

    def _lines(self, x: Bits) -> Iterator[str]:
        result, type = self._values[x], f"i{x.width}"
        operands, types = ", ".join(map(self._of, x.args)), ", ".join(f"i{each.width}" for each in x.args)
        if x.op == "instance":
            yield self._instance(x, result)
        elif x.op == "memory":
            yield from self._memory(x, result)
        elif x.op == "register":
            value, enable = map(self._of, x.args)
            yield from [f"{result}.zero = hw.constant 0 : {type}"] * x.data[1]
            op = f"seq.compreg {value}, %clock" if x.args[1] is TRUE else f"seq.compreg.ce {value}, %clock, {enable}"
            yield f"{result} = {op}{f' reset %reset, {result}.zero' * x.data[1]} : {type}"
        elif x.op == "table":
            values = [*x.data[1], *[0] * ((1 << index_bits(len(x.data[1]))) - len(x.data[1]))]
            array = f"!hw.array<{len(values)}x{type}>"
            listed = ", ".join(f"{each} : {type}" for each in reversed(values))
            yield f"{result}.all = hw.aggregate_constant [{listed}] : {array}"
            yield f"{result} = hw.array_get {result}.all[{operands}] : {array}, {types}"
        elif x.op == "sext":
            more = x.width - x.args[0].width
            yield f"{result}.sign = comb.extract {operands} from {x.args[0].width - 1} : ({types}) -> i1"
            yield f"{result}.signs = comb.replicate {result}.sign : (i1) -> i{more}"
            yield f"{result} = comb.concat {result}.signs, {operands} : i{more}, {types}"
        else:
            spelled = {
                "constant": f"hw.constant {x.data} : {type}",
                "extract": f"comb.extract {operands} from {x.data} : ({types}) -> {type}",
                "concat": f"comb.concat {operands} : {types}",
                "icmp": f"comb.icmp {x.data} {operands} : {types.partition(',')[0]}",
            }
            yield f"{result} = {spelled.get(x.op, f'comb.{x.op} {operands} : {type}')}"

    def text(self, *, is_top: bool) -> str:
        module, outputs = self._module, self._module.outputs.values()
        ports = [f"in %{each}: {_type(each)}" for each in module.timing_ports]
        ports += [f"in %{each.data}: i{each.width}" for each in module.inputs]
        ports += [f"out {name}: i{each.width}" for name, each in module.outputs.items()]
        lines = [line for x in module.signals if x in self._values and x.op != "input" for line in self._lines(x)]
        lines.append(
            f"hw.output {', '.join(map(self._of, outputs))} : {', '.join(f'i{each.width}' for each in outputs)}"
        )
        head = f"hw.module {'private ' * (not is_top)}@{module.name}({', '.join(ports)}) {{"
        return "\n".join([head, *(f"  {line}" for line in lines), "}\n"])


def circt_text(top: Module) -> str:
    return "\n".join(_Printer(each).text(is_top=each is top) for each in top.parts)

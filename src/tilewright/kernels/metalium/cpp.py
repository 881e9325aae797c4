"""A thread as a C++ file. A user's names get in only as identifiers made here, and their text as escaped strings."""

import re
from collections.abc import Iterator
from importlib import resources
from itertools import chain, count
from typing import NamedTuple

from xdsl.dialects import arith, scf
from xdsl.ir import Block, Operation, SSAValue

from tilewright.graph.to_torch.layout import INDENT
from tilewright.ir import metalium_calls as calls
from tilewright.ir import ttkernel
from tilewright.ir.definition import decode
from tilewright.kernels.metalium.spellings import headers, quote, spell_call

_SUPPORT = resources.files("tilewright.kernels.metalium").joinpath("support.cpp.txt").read_text().strip().split("\n\n")
_HELPERS = {re.findall(r"^inline .*?(\w+)\(", part, re.MULTILINE)[0]: part for part in _SUPPORT}
_KEYWORDS = """alignas alignof and and_eq asm assert auto bitand bitor bool break case catch char char8_t char16_t
    char32_t class co_await co_return co_yield compl concept const const_cast consteval constexpr constinit continue
    decltype default delete do double dynamic_cast else enum errno explicit export extern false float for friend goto if
    inline int long mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected public
    register reinterpret_cast requires return short signed sizeof static static_assert static_cast struct switch
    template this thread_local throw true try typedef typeid typename typeof union unsigned using virtual void volatile
    wchar_t while xor xor_eq"""
_OURS = "ckernel get_arg_val get_common_arg_val get_semaphore int32_t p_stall semaphore std uint32_t uint64_t"
_RESERVED = {*_KEYWORDS.split(), *_OURS.split(), *calls.CALLS, *_HELPERS}
# Each operator, and how loosely it binds. Those of bits get brackets whatever they meet.
_OPERATORS = {"muli": ("*", 1), "divsi": ("/", 1), "remsi": ("%", 1), "addi": ("+", 2), "subi": ("-", 2)}
_OPERATORS |= {"shli": ("<<", 4), "shrsi": (">>", 4), "andi": ("&", 4), "ori": ("|", 4), "xori": ("^", 4)}
_COMPARISON, _CHOICE = 3, 5


class _CppExpression(NamedTuple):
    text: str
    looseness: int = 0
    #: Whether a statement could change what it gives.
    is_volatile: bool = False

    def within(self, looseness: int) -> str:
        return f"({self.text})" if self.looseness > looseness else self.text


class Cpp(NamedTuple):
    text: str
    #: What the launch must pass, in order.
    tensors: list[ttkernel.Op]
    compile_time_args: dict[str, int]
    runtime_args: dict[str, ttkernel.Op]
    names_cores: bool


def _is_only_an_address(x: SSAValue) -> bool:
    """Whether it is only added to and passed on, so that its sign cannot matter."""
    users = (use.operation for use in x.uses)
    return all(
        _is_only_an_address(op.result) if isinstance(op, arith.AddiOp) else isinstance(op, ttkernel.Op) for op in users
    )


class _CppWriter:
    def __init__(self) -> None:
        self.terms: dict[SSAValue, _CppExpression] = {}
        self._taken, self._pending = set(_RESERVED), list[SSAValue]()

    def fresh(self, stem: str) -> str:
        # In lower case, since Metalium's macros are in upper. SFPI's begin with v_, and the rest with tt_.
        stem = re.sub(r"^(?=v_|tt_|\d|$)", "x", re.sub(r"[^a-z0-9]+", "_", stem.lower()).strip("_"))
        names = chain([stem], (f"{stem}_{n}" for n in count(2)))
        self._taken.add(name := next(each for each in names if each not in self._taken))
        return name

    def name(self, x: SSAValue, stem: str = "value") -> str:
        self.terms[x] = _CppExpression(self.fresh((x.name_hint or "").strip("_") or stem))
        return self.terms[x].text

    def _take(self, x: SSAValue) -> _CppExpression:
        if x in self._pending:
            self._pending.remove(x)
        return self.terms[x]

    def _keep(self, x: SSAValue) -> str:
        text, is_address = self._take(x).text, x.type == ttkernel.TYPES["noc_addr"]
        stem = "address" if is_address or "_ptr(" in text else "value"
        return f"const {'uint64_t' if is_address else 'int32_t'} {self.name(x, stem)} = {text};"

    def _settle(self) -> list[str]:
        """Stores in variables the pending values that the next statement could change."""
        return [self._keep(x) for x in list(self._pending) if self.terms[x].is_volatile]

    def _term(self, op: Operation) -> _CppExpression:
        name, operands = op.name.partition(".")[2], [self._take(x) for x in op.operands]
        is_volatile = any(each.is_volatile for each in operands)
        if isinstance(op, arith.ConstantOp):
            value = decode(op.value)
            return _CppExpression("INT32_MIN" if value == -(2**31) else str(value), 2 * (value < 0))
        if isinstance(op, ttkernel.Load | arith.ExtUIOp):
            return operands[0]._replace(is_volatile=is_volatile or name == "load")
        if isinstance(op, ttkernel.Op):
            return _CppExpression(self._spell(op, operands)[0], 0, is_volatile or type(op) not in calls.ADDRESSING)
        a, b = operands
        if name in ("minsi", "maxsi"):
            return _CppExpression(f"std::{name[:3]}<int32_t>({a.text}, {b.text})", 0, is_volatile)
        is_test = isinstance(op, arith.CmpiOp)
        sign, looseness = (ttkernel.COMPARISONS[op.predicate.value.data], _COMPARISON) if is_test else _OPERATORS[name]  # type: ignore[attr-defined]
        left, right = (0, 0) if looseness > _COMPARISON else (looseness - is_test, looseness - 1)
        return _CppExpression(f"{a.within(left)} {sign} {b.within(right)}", looseness, is_volatile)

    def _spell(self, op: ttkernel.Op, operands: list[_CppExpression]) -> list[str]:
        keys = (each.name for each in op.PARAMETERS if each.kind in ttkernel.TYPES)
        return spell_call(op, {key: each.text for key, each in zip(keys, operands, strict=False)})

    def _define(self, op: Operation, term: _CppExpression) -> list[str]:
        """A value with no name and one use is written where it is used."""
        (x,) = op.results
        self.terms[x], users = term, [use.operation for use in x.uses]
        if isinstance(op, arith.ConstantOp):
            return []
        is_unsigned = op.name.endswith("_ptr") and not _is_only_an_address(x)
        is_bound = term.is_volatile and any(isinstance(each, scf.ForOp) for each in users)
        is_near = len(users) == 1 and users[0].parent is op.parent
        if is_near and not (x.name_hint or is_unsigned or is_bound or op.name == "ttkernel.mailbox_read"):
            self._pending.append(x)
            return []
        return [self._keep(x)]

    def block(self, block: Block) -> list[str]:
        outer, self._pending, taken = self._pending, [], set(self._taken)
        lines = [INDENT * (line[0] != "#") + line for op in block.ops for line in self._statement(op)]
        is_scope = not isinstance(block.parent_op(), ttkernel.Only) and not isinstance(block.last_op, scf.ConditionOp)
        self._pending, self._taken = outer, taken if is_scope and not block.parent_op().results else self._taken  # type: ignore[union-attr]
        return lines

    def _choice(self, op: scf.IfOp) -> list[str]:
        test = self._take(op.cond)
        bodies = [self.block(region.block) for region in op.regions]
        a, b = (self.terms[region.block.last_op.operands[0]] for region in op.regions)  # type: ignore[union-attr]
        if not any(bodies):
            text = " ".join([test.within(_COMPARISON), "?", a.within(_COMPARISON), ":", b.within(_COMPARISON)])
            return self._define(op, _CppExpression(text, _CHOICE, any(each.is_volatile for each in (test, a, b))))
        name = self.name(op.results[0])
        first, second = ([*body, f"{INDENT}{name} = {x.text};"] for body, x in zip(bodies, (a, b), strict=True))
        return [f"int32_t {name};", f"if ({test.text}) {{", *first, "} else {", *second, "}"]

    def _statement(self, op: Operation) -> Iterator[str]:
        if isinstance(op, scf.YieldOp | scf.ConditionOp):
            return
        if op.results and not isinstance(op, ttkernel.Variable):
            yield from self._choice(op) if isinstance(op, scf.IfOp) else self._define(op, self._term(op))
            return
        operands = [self._take(x) for x in op.operands]
        texts = [each.text for each in operands]
        yield from self._settle()
        if isinstance(op, scf.ForOp):
            counter, (start, stop, step) = self.name(op.body.block.args[0], "i"), operands
            onward = f"++{counter}" if step.text == "1" else f"{counter} += {step.text}"
            yield f"for (int32_t {counter} = {start.text}; {counter} < {stop.within(2)}; {onward}) {{"
            yield from [*self.block(op.body.block), "}"]
            self._taken.remove(counter)
        elif isinstance(op, scf.IfOp):
            first, second = (self.block(region.block) for region in op.regions)
            yield from [f"if ({texts[0]}) {{", *first, *["} else {"] * bool(second), *second, "}"]
        elif isinstance(op, scf.WhileOp):
            before, test = self.block(op.before_region.block), self.terms[op.before_region.block.last_op.operands[0]]  # type: ignore[union-attr]
            leave = f"{INDENT}if (!{test.within(0)}) break;"
            yield from ["while (true) {", *before, leave] if before else [f"while ({test.text}) {{"]
            yield from [*self.block(op.after_region.block), "}"]
        elif isinstance(op, ttkernel.Op):
            yield from self._call(op, operands, texts)

    def _call(self, op: ttkernel.Op, operands: list[_CppExpression], texts: list[str]) -> list[str]:
        match op.word():
            case "only":
                lines = [line.removeprefix(INDENT) for line in self.block(op.block)]
                return [f"#ifdef TRISC_{op['thread'].upper()}", *lines, "#endif"]
            case "variable":
                return [f"int32_t {self.name(op.results[0])} = {texts[0]};"]
            case "store":
                return [f"{texts[0]} = {texts[1]};"]
            case "assert":
                return [f"ASSERT({texts[0]});  // {quote(op['text'])}"]
            case "print":
                is_shared = ttkernel.thread_of(op)["kind"] == ttkernel.COMPUTE and not ttkernel.is_guarded(op)
                arguments = [quote(op["text"])[:-1] + '\\n"', *(f"int32_t({each})" for each in texts)]
                return [f"DPRINT{'_MATH' * is_shared}({', '.join(arguments)});"]
        return [f"{each};" for each in self._spell(op, operands)]


def _helpers(text: str) -> list[str]:
    needed = list[str]()
    for name, part in reversed(_HELPERS.items()):  # a helper uses only those before it
        if re.search(rf"\b{name}[(<]", "\n".join([text, *needed])):
            needed.insert(0, part)
    return needed


def to_cpp(program: ttkernel.Op, thread: ttkernel.Op) -> Cpp:
    used = {x.owner for op in thread.walk() for x in op.operands}
    names_cores = any(op.name in ("ttkernel.get_noc_addr", "ttkernel.get_noc_multicast_addr") for op in thread.walk())
    writer, made, lines, offset = _CppWriter(), Cpp("", [], {}, {}, names_cores), [], "0"
    for op in (each for each in program.block.ops if isinstance(each, ttkernel.Op) and each in used):
        name = writer.name(op.results[0], op.word())
        if type(op) is ttkernel.Tensor:
            layout, place = writer.fresh(f"{name}_args"), len(made.tensors)
            place += names_cores * (program["columns"] + program["rows"])
            lines.append(f"constexpr auto {layout} = TensorAccessorArgs<{offset}>();")
            lines.append(f"const auto {name} = TensorAccessor({layout}, get_common_arg_val<uint32_t>({place}));")
            offset = f"{layout}.next_compile_time_args_offset()"
            made.tensors.append(op)
        elif type(op) is ttkernel.CompileTimeArg:
            lines.append(f'constexpr int32_t {name} = get_named_compile_time_arg_val("{name}");')
            made.compile_time_args[name] = op["value"] % 2**32
        elif type(op) is ttkernel.RuntimeArg:
            lines.append(f"const int32_t {name} = get_arg_val<uint32_t>({len(made.runtime_args)});")
            made.runtime_args[name] = op
        elif type(op) is ttkernel.Semaphore:
            lines.append(f"const int32_t {name} = get_semaphore({op['index']});")
        else:
            lines.append(f"constexpr uint32_t {name} = tt::CBIndex::c_{op['index']};  // {op['format']}")
    body = [*(INDENT + line for line in lines), *[""] * bool(lines), *writer.block(thread.block)]
    main = "\n".join(["void kernel_main() {", *body, "}"])
    includes = "\n".join(f'#include "{each}"' for each in headers(thread))
    title = f"// The {thread['kind']} thread of {quote(program['title'])}, for {program['architecture']}."
    parts = [title, "#include <algorithm>\n#include <cstdint>", includes, *_helpers(main), main]
    return made._replace(text="\n\n".join(parts).replace("$columns", str(program["columns"])) + "\n")

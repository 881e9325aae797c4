"""Writes a TTIR function as a PyTorch module. The file's own text gets in only through `Names`, or quoted."""

import builtins
import keyword
import re
import textwrap
from collections.abc import Mapping, Sequence

from xdsl.dialects import func, scf
from xdsl.dialects.builtin import ModuleOp, NameLoc, StringAttr
from xdsl.ir import Block, Operation, SSAValue

from tilewright.errors import UnsupportedError
from tilewright.graph.decompose import DECOMPOSITIONS
from tilewright.graph.mesh.unroll import UnrollMesh
from tilewright.graph.rewrite import rewrite
from tilewright.graph.simplify import SIMPLIFICATIONS, splat
from tilewright.graph.to_torch.layout import INDENT, WIDTH, called_from, read_definitions, statement
from tilewright.graph.to_torch.torch_ops import EXPRESSIONS, Term, held_as, held_name, literal, type_name
from tilewright.ir import host, sparse, ttir
from tilewright.ir.control import is_plumbing, scalar_source
from tilewright.ir.definition import TableOp, decode
from tilewright.ir.diagnostics import blaming
from tilewright.ir.functions import NAME, constants, entries, returned, tags_of
from tilewright.ir.locations import at
from tilewright.ir.passes import Compilation
from tilewright.ir.tensor import Tensor
from tilewright.ir.text import parse_ttir
from tilewright.ir.types import spec_of
from tilewright.runtime import structure
from tilewright.runtime.arrays import Array
from tilewright.runtime.places import without_folders
from tilewright.runtime.saved import Saved
from tilewright.runtime.weights import read

_LONGEST_INLINED = 48
_LONGEST_NAME = 48
#: The functions that an emitted module may need.
_SUPPORT = read_definitions("tilewright.graph.to_torch", "support.py.txt")


class Names:
    """Makes identifiers of any text. Each differs from the others, and from the reserved ones."""

    def __init__(self, reserved: Sequence[str] = ()) -> None:
        ours = "self", "torch", "F", "base64", "Model", *"lIO"
        self._counts = dict.fromkeys([*keyword.kwlist, *dir(builtins), *_SUPPORT, *reserved, *ours], 0)

    def fresh(self, wanted: str) -> str:
        stem = "_".join(re.findall(r"[A-Za-z0-9]+", wanted))
        if len(stem) > _LONGEST_NAME:  # the last words say the most
            stem = stem[-_LONGEST_NAME - 1 :].split("_", 1)[-1][-_LONGEST_NAME:]
        name = stem = stem if stem[:1].isalpha() else f"x{stem}"
        while name in self._counts:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._counts[name] = 0
        return name


class _Body:
    def __init__(self, names: Names, depth: int = 2) -> None:
        self.lines: list[str] = []
        self.terms: dict[SSAValue, Term] = {}
        self._names, self._depth = names, depth

    def say(self, before: str, expression: str = "", after: str = "") -> None:
        depth = self._depth
        self.lines += statement(depth, before, expression, after) if expression else [INDENT * depth + before]

    def name(self, value: SSAValue, wanted: str) -> str:
        self.terms[value] = Term(self._names.fresh(wanted), *spec_of(value))
        return self.terms[value].text

    def hold(self, argument: SSAValue) -> None:
        """Views an argument as the type that it is held in, if that is another."""
        if held_as((x := self.terms[argument]).dtype) is not x.dtype:
            self.say(f"{x} = ", f"{x}.view({held_name(x.dtype)})")

    def _assign(self, names: Sequence[str], values: Sequence[SSAValue]) -> None:
        texts = [(name, self.terms[value].text) for name, value in zip(names, values, strict=True)]
        pairs = [(name, text) for name, text in texts if name != text]
        if len(", ".join(names)) <= _LONGEST_NAME:
            self.say(f"{', '.join(name for name, _ in pairs)} = " if pairs else "pass", ", ".join(t for _, t in pairs))
            return
        self.say("(")
        self.lines += [f"{INDENT * (self._depth + 1)}{name}," for name in names]
        self.say(") = ", "".join(f"{text}, " for _, text in texts))

    def _result_names(self, op: Operation, wanted: str) -> list[str]:
        """One that nothing reads is an underscore."""
        return [self.name(result, wanted) if result.first_use else "_" for result in op.results]

    def block(self, block: Block) -> Sequence[SSAValue]:
        *ops, end = block.ops
        for op in ops:
            with blaming(op.name, op.location):
                if isinstance(op, scf.WhileOp):
                    self._loop(op)
                elif isinstance(op, scf.IndexSwitchOp):
                    self._switch(op)
                elif isinstance(op, host.Assert):
                    self._assertion(op)
                elif isinstance(op, sparse.Kernel):
                    raise UnsupportedError("a program with sparse tensors cannot be written as PyTorch")
                elif not is_plumbing(op):
                    self._op(op)
        return [scalar_source(value) for value in end.operands]

    def _assertion(self, op: TableOp) -> None:
        # The layout would rewrite a quote within a string.
        message = re.sub("[\"']", "`", op.settings["message"] + without_folders(at(op.location)))
        target = f"{self.name(op.results[0], 'holds')} = " if op.results[0].first_use else ""
        self.say(target, f"assert_true({self.terms[op.operands[0]]}, {message!r})")

    def _op(self, op: Operation) -> None:
        if not isinstance(op, TableOp) or type(op) not in EXPRESSIONS:
            raise UnsupportedError("it has no form in torch")
        out, first = spec_of(op.results[0]), op.results[0]
        if not out.size:
            for result in op.results:
                shape, dtype = spec_of(result)
                self.terms[result] = Term(f"torch.empty({shape}, dtype={held_name(dtype)})", shape, dtype)
            return
        text = EXPRESSIONS[type(op)](out, *(value and self.terms[value] for value in op.arguments), **op.settings)
        number = splat(Tensor(first)) if isinstance(op, ttir.Full) and not out.shape else None
        user = first.get_user_of_unique_use() if len(op.results) == 1 else None
        ends = isinstance(user, func.ReturnOp) and user is op.next_op and len(user.operands) == 1
        if number is not None or ends or (user and user.parent is op.parent and len(text) <= _LONGEST_INLINED):
            self.terms[first] = Term(text, *out, number)
            return
        label = op.location.desc.data if isinstance(op.location, NameLoc) else op.name.partition(".")[2]
        self.say(f"{', '.join(self._result_names(op, label))} = ", text)
        for result in op.results[1:]:  # the indices of a sort or a pool, which torch gives as int64
            if result.first_use and (dtype := held_as(spec_of(result).dtype)).bits != 64:
                self.say(f"{self.terms[result]} = ", f"{self.terms[result]}.to({type_name(dtype)})")

    def _loop(self, op: scf.WhileOp) -> None:
        names = [self.name(result, "state") for result in op.results]
        self._assign(names, op.operands)
        for region in op.regions:
            self.terms.update(zip(region.block.args, (self.terms[result] for result in op.results), strict=True))
        self.say("while True:")
        self._depth += 1
        self.say("if ", f"not {self.terms[self.block(op.before_region.block)[0]]}", ":")
        self.say(f"{INDENT}break")
        self._assign(names, self.block(op.after_region.block))
        self._depth -= 1

    def _switch(self, op: scf.IndexSwitchOp) -> None:
        names, cases = self._result_names(op, "chosen"), [*map(str, range(len(op.case_regions))), "_"]
        self.say("match ", f"int({self.terms[scalar_source(op.arg)]})", ":")
        for case, region in zip(cases, [*op.case_regions, op.default_region], strict=True):
            self.say(f"{INDENT}case {case}:")
            self._depth += 2
            self._assign(names, self.block(region.block))
            self._depth -= 2


def _as_declared(term: Term) -> str:
    return term.text if held_as(term.dtype) is term.dtype else f"{term}.view({type_name(term.dtype)})"


def _write_back(body: _Body, names: Names, results: list[str], writes: list[tuple[Term, Term]]) -> list[str]:
    """Gives the results' names. They and the new values are copied first: each may be a view of what is written."""
    kept = [names.fresh("result") for _ in results]
    new = [names.fresh(f"new_{argument}") for argument, _ in writes]
    for name, value in zip([*kept, *new], [*results, *(value for _, value in writes)], strict=True):
        body.say(f"{name} = ", f"{value}.clone()")
    for (argument, _), name in zip(writes, new, strict=True):
        body.say("", f"{argument}.copy_({name})")
    return kept


def _forward(function: func.FuncOp, results: int, writes: Sequence[int], constants: Mapping[int, Array]) -> list[str]:
    body, parameters = _Body(names := Names()), {}
    for argument, tag in zip(function.args, tags_of(function), strict=True):
        given, spec = tag.get(NAME), spec_of(argument)
        name = body.name(argument, given.data if isinstance(given, StringAttr) else f"arg{argument.index}")
        if argument.index in constants:
            if argument.first_use:
                body.say(f"{name} = ", literal(constants[argument.index]))
            continue
        parameters[name] = spec
        if argument.first_use or argument.index in writes:
            body.hold(argument)
    values = body.block(function.body.block)
    given_back = [_as_declared(body.terms[value]) for value in values[:results]]
    if writes:
        changed = zip(writes, values[len(values) - len(writes) :], strict=True)
        pairs = [(body.terms[function.args[position]], body.terms[value]) for position, value in changed]
        given_back = _write_back(body, names, given_back, pairs)
    body.say("return ", ", ".join(given_back) or "()")
    if not parameters:
        return [f"{INDENT}def forward(self):", *body.lines]
    listed = [f"{INDENT * 2}{name},  # {spec}" for name, spec in parameters.items()]
    return [f"{INDENT}def forward(", f"{INDENT * 2}self,", *listed, f"{INDENT}):", *body.lines]


def _decompose(function: func.FuncOp) -> None:
    """Decomposes the ops that have no expression."""
    rewrite(function, DECOMPOSITIONS.only(*DECOMPOSITIONS.keys() - EXPRESSIONS), SIMPLIFICATIONS.only(ttir.Reshape))


def support_for(text: str) -> tuple[list[str], list[str]]:
    """The imports and the functions that emitted text needs."""
    needed = called_from(text, _SUPPORT)
    imports = ["import base64\n"] * ("from_base64" in needed) + ["import torch"]
    imports += ["import torch.nn.functional as F"] * any(re.search(r"\bF\.", each) for each in (text, *needed.values()))
    return imports, list(needed.values())


def torch_module(module: ModuleOp, results: int, writes: Sequence[int], constants: Mapping[int, Array]) -> str:
    """The text of a Python file. The module is used up.

    The function's first ``results`` values are returned, and its last ones are written to the arguments at
    ``writes``. ``constants`` gives the values of arguments that the file is to hold itself.
    """
    function = entries(module)[0]
    end = function.body.block.last_op
    assert end is not None
    end.operands = [*end.operands[:results], *returned(function)[len(end.operands) - len(writes) :]]
    Compilation(module).run(UnrollMesh())
    _decompose(function)
    text = "\n".join(["class Model(torch.nn.Module):", *_forward(function, results, writes, constants)])
    imports, support = support_for(text)
    docstring = '"""A TTIR function as a PyTorch module, written by Tilewright."""\n'
    return "\n".join([docstring, *imports, "\n", "\n\n\n".join([*support, text]), ""])


def torch_function(function: func.FuncOp, names: Names, notes: Sequence[str]) -> str:
    """A plain function, with the notes as its docstring. The function is used up."""
    _decompose(function)
    body, parameters = _Body(names, depth=1), []
    for argument, tag in zip(function.args, tags_of(function), strict=True):
        parameters.append(body.name(argument, decode(tag[NAME]) if NAME in tag else "x"))
        body.hold(argument)
    body.say("return ", ", ".join(_as_declared(body.terms[value]) for value in body.block(function.body.block)))
    head = statement(0, "def ", f"{function.sym_name.data}({', '.join(parameters)})", ":")
    lines = [line for note in notes for line in textwrap.wrap(note, WIDTH - len(INDENT), subsequent_indent=INDENT)]
    docstring = [f'"""{lines[0]}"""'] if len(lines) == 1 and len(lines[0]) < WIDTH - 10 else ['"""', *lines, '"""']
    return "\n".join([*head, *(INDENT + line for line in docstring if notes), *body.lines])


def torch_module_of(source: Saved) -> str:
    """For a program. The weights that are constants are written into it."""
    module, signature = parse_ttir(source.ttir), source.signature
    first = len(signature.inputs)
    held = {n: read(source.weights[n - first]) for n in constants(entries(module)[0]) if n >= first}
    return torch_module(module, structure.count(signature.results), signature.writes, held)

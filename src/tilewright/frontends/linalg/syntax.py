"""The short forms of upstream's ops.

xDSL has these dialects, but its forms lag upstream's, and importing them would slow every compile of a text.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from xdsl.dialects.builtin import TensorType, i1
from xdsl.ir import Attribute, Block, Operation, Region
from xdsl.parser import Parser
from xdsl.utils.mlir_lexer import MLIRTokenKind

from tilewright.errors import UnsupportedError
from tilewright.frontends.linalg.forms import INDEX, Form, element_of, new_op
from tilewright.frontends.mlir.literals import Literal, held
from tilewright.frontends.mlir.table import READERS

_F = TypeVar("_F", bound=Callable[[Form], None])
_PAREN = Parser.Delimiter.PAREN
_ON_BUFFERS = "only ops on tensors are read, so give the module as it was before bufferization"
_HINTS = {
    "memref": _ON_BUFFERS,
    "bufferization": _ON_BUFFERS,
    "vector": "give the module as it was before vectorization",
    "cf": "write control flow with scf",
    "sparse_tensor": "give sparse tensors as arguments and results, and compute on them with linalg",
}
_FORMS: dict[str, Callable[[Form], None]] = {}


def _form(*names: str) -> Callable[[_F], _F]:
    def enter(read: _F) -> _F:
        _FORMS.update(dict.fromkeys(names, read))
        return read

    return enter


def _flags(type: Any) -> Attribute:
    return TensorType(i1, type.shape, type.encoding) if isinstance(type, TensorType) else i1


def _scalar(form: Form) -> None:
    """``op [predicate,] operands [flags] : types``, as nearly all of arith and math are written."""
    parser, short = form.parser, form.name.partition(".")[2]
    if compares := short in ("cmpi", "cmpf"):
        form.values["predicate"] = parser.parse_optional_str_literal() or parser.parse_identifier()
        form.expect(",")
    names = form.names()
    if form.takes("to"):
        names += parser.parse_comma_separated_list(Parser.Delimiter.SQUARE, form.name_of_value)
    while flag := parser.parse_optional_identifier():
        if form.at(MLIRTokenKind.LESS):
            form.values[flag] = parser.parse_comma_separated_list(Parser.Delimiter.ANGLE, parser.parse_identifier)
        elif short == "truncf":
            form.values["roundingmode"] = flag
    types = form.types("to")
    inputs, form.results = [types[0]] * len(names), [types[-1]]
    if short == "select":
        inputs = [types[0] if len(types) > 1 else i1, types[-1], types[-1]]
    elif short == "fpowi":
        inputs, form.results = types, types[:1]
    elif compares or short.startswith("is"):
        form.results = [_flags(types[0])]
    elif short.endswith("_extended") or short == "sincos":
        form.results = [types[0], types[-1]]
    form.add(names, inputs)


@_form("arith.constant")
def _constant(form: Form) -> None:
    parser = form.parser
    form.attributes()
    if form.at(MLIRTokenKind.BARE_IDENT) and parser._current_token.text not in ("true", "false"):
        value: Any = parser.parse_attribute()
        if not isinstance(getattr(value, "data", None), Literal):
            raise UnsupportedError("arith.constant must be a number, or a value such as dense<1.0>")
        form.values["value"], form.results = value, [value.data.type]
        return
    start = parser.pos  # the text is kept, since a Python float would lose the bits of a NaN
    parser.parse_number(allow_boolean=True)
    text = parser.lexer.input.content[start : parser.pos].strip()
    form.results = [i1] if text in ("true", "false") and not form.at(MLIRTokenKind.COLON) else form.types()
    form.values["value"] = Literal(text, TensorType(form.results[0], ()))


@_form("linalg.yield", "tensor.yield", "scf.yield", "sparse_tensor.yield")
def _yield(form: Form) -> None:
    form.attributes()
    form.typed_operands()


def _ins_and_outs(form: Form) -> list[Attribute]:
    """Gives the types of the results that those imply."""
    form.values["operandSegmentSizes"] = ins, _ = form.group("ins"), form.group("outs")
    return [each.type for each in form.operands[ins:] if isinstance(each.type, TensorType)]


def _structured(form: Form) -> None:
    parser = form.parser
    for _ in range(2):
        while key := parser.parse_optional_keyword("kind") or parser.parse_optional_keyword("indexing_maps"):
            form.expect("=")
            form.values[key] = parser.parse_attribute()
        if form.takes("<"):
            form.attributes()
            form.expect(">")
        form.attributes()
    _ins_and_outs(form)
    if form.name == "linalg.generic":
        if form.takes("attrs"):
            form.expect("=")
            form.attributes()
        form.region()
    else:
        form.attributes()
    form.results = form.arrow()


@_form("linalg.map", "linalg.reduce", "linalg.transpose", "linalg.broadcast")
def _with_implied_results(form: Form) -> None:
    parser, payload = form.parser, None
    if form.name in ("linalg.map", "linalg.reduce") and form.takes("{"):
        payload = parser.parse_identifier(), parser.parse_optional_attr_dict()
        form.expect("}")
    form.results = _ins_and_outs(form)
    if form.name != "linalg.map":
        key = "permutation" if form.name == "linalg.transpose" else "dimensions"
        form.expect(key, "=")
        form.values[key] = form.integers()
    form.attributes()
    if payload:
        block = Block(arg_types=[element_of(each.type) for each in form.operands])
        *ins, out = block.args
        op = new_op(payload[0], [out, *ins] if form.name == "linalg.reduce" else ins, [out.type], **payload[1])
        block.add_ops([op, new_op("linalg.yield", op.results, [])])
        form.regions.append(Region(block))
    elif form.name in ("linalg.map", "linalg.reduce"):
        form.region(parser.parse_comma_separated_list(_PAREN, partial(_argument, parser)))


def _argument(parser: Parser) -> Parser.Argument:
    return (parser.parse_argument(), parser.parse_optional_location())[0]


def _dimension(form: Form, keyword: str) -> int:
    form.expect(keyword)
    with form.parser.in_parens():
        return form.parser.parse_integer()


@_form("linalg.softmax")
def _softmax(form: Form) -> None:
    form.attributes()
    form.values["dimension"] = _dimension(form, "dimension")
    _ins_and_outs(form)
    form.results = form.arrow()


@_form("linalg.index")
def _index(form: Form) -> None:
    form.values["dim"] = form.parser.parse_integer()
    form.results = form.types()


@_form("linalg.pack", "linalg.unpack", "tensor.pack", "tensor.unpack")
def _pack(form: Form) -> None:
    source = form.name_of_value()
    form.group("padding_value")
    for key in ("outer_dims_perm", "inner_dims_pos"):
        if form.takes(key):
            form.expect("=")
            form.values[key] = form.integers()
    form.expect("inner_tiles", "=")
    form.mixed("static_inner_tiles")
    form.expect("into")
    types = _lead(form, [source, form.name_of_value()], "->")
    form.results = types[1:]


def _lead(form: Form, names: list[Any], *separators: str) -> list[Any]:
    """Reads the types, of which the first are those of the op's first operands."""
    later, form.operands = form.operands, []
    form.add(names, (types := form.types(*separators))[: len(names)])
    form.operands += later
    return types


@_form("tensor.empty", "bufferization.alloc_tensor")
def _empty(form: Form) -> None:
    form.indices(_PAREN)
    form.results = form.types()


@_form("tensor.extract")
def _extract(form: Form) -> None:
    source = form.name_of_value()
    form.indices()
    form.results = [element_of(_lead(form, [source])[0])]


@_form("tensor.insert")
def _insert(form: Form) -> None:
    element = form.name_of_value()
    form.expect("into")
    target = form.name_of_value()
    form.indices()
    form.results = _lead(form, [target])
    form.operands.insert(0, form.parser.resolve_operand(element, element_of(form.results[0])))


@_form("tensor.extract_slice", "tensor.insert_slice", "tensor.parallel_insert_slice")
def _slice(form: Form) -> None:
    names = [form.name_of_value()]
    if form.takes("into"):
        names.append(form.name_of_value())
    for key in ("static_offsets", "static_sizes", "static_strides"):
        form.mixed(key)
    types = _lead(form, names, "to", "into")
    form.results = [] if form.name == "tensor.parallel_insert_slice" else types[1:]


@_form("tensor.expand_shape", "tensor.collapse_shape")
def _reassociate(form: Form) -> None:
    source = form.name_of_value()
    form.values["reassociation"] = form.parser.parse_comma_separated_list(Parser.Delimiter.SQUARE, form.integers)
    if form.takes("output_shape"):
        form.mixed("static_output_shape")
    form.results = _lead(form, [source], "into")[1:]


def _functional(form: Form, names: list[Any]) -> None:
    form.attributes()
    form.expect(":")
    type = form.parser.parse_function_type()
    form.add(names, type.inputs.data)
    form.results = list(type.outputs)


@_form("tensor.reshape")
def _reshape(form: Form) -> None:
    _functional(form, [form.name_of_value(), *form.parser.parse_op_args_list()])


@_form("tensor.concat")
def _concat(form: Form) -> None:
    form.values["dim"] = _dimension(form, "dim")
    _functional(form, form.names())


@_form("tensor.pad")
def _pad(form: Form) -> None:
    source = form.name_of_value()
    form.takes("nofold")
    for side in ("low", "high"):
        form.expect(side)
        form.mixed(f"static_{side}")
    form.region()
    form.results = _lead(form, [source], "to")[1:]


@_form("tensor.cast", "tensor.bitcast", "sparse_tensor.convert")
def _cast(form: Form) -> None:
    form.results = _lead(form, [form.name_of_value()], "to")[1:]


@_form("tensor.dim", "tensor.rank", "sparse_tensor.number_of_entries")
def _size(form: Form) -> None:
    form.attributes()
    names = form.names()
    form.add(names, [*form.types(), INDEX][: len(names)])
    form.results = [INDEX]


@_form("tensor.from_elements", "tensor.splat")
def _from_elements(form: Form) -> None:
    names = form.names()
    form.indices()
    form.results = form.types()
    form.operands[:0] = [form.parser.resolve_operand(name, element_of(form.results[0])) for name in names]


@_form("tensor.generate")
def _generate(form: Form) -> None:
    names = form.names()
    form.add(names, [INDEX] * len(names))
    form.region()
    form.results = form.types()


@_form("affine.apply", "affine.min", "affine.max")
def _affine(form: Form) -> None:
    form.values["map"] = form.parser.parse_attribute()
    form.indices(_PAREN)
    form.indices()
    form.attributes()
    form.results = [INDEX]


@_form("cf.assert")
def _assert(form: Form) -> None:
    form.add([form.name_of_value()], [i1])
    form.expect(",")
    form.values["msg"] = form.parser.parse_str_literal()
    form.attributes()


def _resolved(arguments: list[Parser.UnresolvedArgument], types: list[Attribute]) -> list[Parser.Argument]:
    return [argument.resolve(type) for argument, type in zip(arguments, types, strict=True)]


@_form("scf.for")
def _for(form: Form) -> None:
    form.values["unsignedCmp"] = form.takes("unsigned")
    counter, bounds = form.parser.parse_argument(expect_type=False), []
    for word in ("=", "to", "step"):
        form.expect(word)
        bounds.append(form.name_of_value())
    arguments, initial = form.assignments() if form.takes("iter_args") else ([], [])
    form.results = form.arrow()
    type = form.parser.parse_type() if form.takes(":") else INDEX
    form.add([*bounds, *initial], [type, type, type, *form.results])
    form.region(_resolved([counter, *arguments], [type, *form.results]), "scf.yield")
    form.attributes()


@_form("scf.forall")
def _forall(form: Form) -> None:
    parser = form.parser
    counters = parser.parse_comma_separated_list(_PAREN, lambda: parser.parse_argument(expect_type=False))
    if form.takes("in"):
        form.values |= {"staticLowerBound": (0,) * len(counters), "staticStep": (1,) * len(counters)}
        form.mixed("staticUpperBound", _PAREN)
    else:
        for word, key in (("=", "staticLowerBound"), ("to", "staticUpperBound"), ("step", "staticStep")):
            form.expect(word)
            form.mixed(key, _PAREN)
    arguments, initial = form.assignments() if form.takes("shared_outs") else ([], [])
    form.results = form.arrow()
    form.add(initial, form.results)
    form.region(_resolved([*counters, *arguments], [*[INDEX] * len(counters), *form.results]), "scf.forall.in_parallel")
    form.attributes()


@_form("scf.forall.in_parallel", "scf.execute_region")
def _one_region(form: Form) -> None:
    form.results = form.arrow()
    form.takes("no_inline")
    form.region()
    form.attributes()


@_form("scf.if")
def _if(form: Form) -> None:
    form.add([form.name_of_value()], [i1])
    form.results = form.arrow()
    form.region(end="scf.yield")
    if form.takes("else"):
        form.region(end="scf.yield")
    else:
        form.regions.append(Region())
    form.attributes()


@_form("scf.while")
def _while(form: Form) -> None:
    arguments, initial = form.assignments()
    _functional(form, initial)
    form.region(_resolved(arguments, [each.type for each in form.operands]))
    form.expect("do")
    form.region()
    form.parser.parse_optional_attr_dict_with_keyword()


@_form("scf.condition")
def _condition(form: Form) -> None:
    form.add(form.parser.parse_op_args_list(), [i1])
    _yield(form)


@_form("scf.index_switch")
def _switch(form: Form) -> None:
    form.add([form.name_of_value()], [INDEX])
    form.attributes()
    form.results, cases = form.arrow(), []
    if form.takes(","):  # several types stand here with no brackets
        form.results += form.parser.parse_comma_separated_list(Parser.Delimiter.NONE, form.parser.parse_type)
    while form.takes("case"):
        cases.append(form.parser.parse_integer())
        form.region(end="scf.yield")
    form.expect("default")
    form.region(end="scf.yield")
    form.values["cases"] = tuple(cases)
    form.regions.insert(0, form.regions.pop())


@_form("bufferization.dealloc_tensor")
def _dealloc(form: Form) -> None:
    form.typed_operands()


@_form("sparse_tensor.assemble")
def _assemble(form: Form) -> None:
    parser = form.parser
    names = list(parser.parse_op_args_list())
    form.expect(",")
    names.append(form.name_of_value())
    form.attributes()
    form.expect(":")
    types = parser.parse_comma_separated_list(_PAREN, parser.parse_type)
    form.expect(",")
    form.add(names, [*types, parser.parse_type()])
    form.expect("to")
    form.results = [parser.parse_type()]


@_form("sparse_tensor.unary", "sparse_tensor.binary")
def _by_presence(form: Form) -> None:
    names = form.names()
    *types, result = form.types("to")
    form.add(names, types)
    form.results = [result]
    for case in ("present", "absent") if form.name.endswith("unary") else ("overlap", "left", "right"):
        form.expect(case, "=")
        if case in ("left", "right") and form.takes("identity"):
            form.values[f"{case}_identity"] = True
            form.regions.append(Region())
        else:
            form.region()


@_form("sparse_tensor.select", "sparse_tensor.reduce")
def _on_stored_values(form: Form) -> None:
    names = form.names()
    form.results = form.types()
    form.add(names, form.results * len(names))
    form.region()


@_form("ml_program.global")
def _global(form: Form) -> None:
    """torch-mlir declares a seed in every module. The ops that would use one are refused."""
    while form.parser.parse_optional_identifier():
        pass
    form.parser.parse_symbol_name()
    form.parser.parse_optional_comma_separated_list(_PAREN, form.parser.parse_attribute)
    form.types()
    form.attributes()


_BY_DIALECT = {"arith": _scalar, "math": _scalar, "linalg": _structured}


def parse_short_form(name: str, op: type[Operation], parser: Parser) -> Operation:
    form, dialect = Form(name, parser), name.partition(".")[0]
    read = _FORMS.get(name) or (_BY_DIALECT.get(dialect) if name in READERS else None)
    if read is None:
        hint = f"\n  hint: {_HINTS[dialect]}" if dialect in _HINTS else ""
        raise UnsupportedError(f"{name} is not an op that can be compiled{hint}")
    read(form)
    return op.create(
        operands=form.operands, result_types=form.results, attributes=held(form.values), regions=form.regions
    )

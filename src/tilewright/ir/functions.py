"""Functions, and the tags on their arguments."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from xdsl.dialects import func
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, ModuleOp, StringAttr, UnitAttr
from xdsl.ir import Attribute, Block, Region, SSAValue

from tilewright.dtypes import Spec
from tilewright.ir.definition import INT64, decode
from tilewright.ir.ttcore import ArgumentType, ArgumentTypeAttr
from tilewright.ir.types import spec_of

MAIN = "main"
ARGUMENT_TYPE = "ttcore.argument_type"
NAME = "ttir.name"
#: On an argument: the result that is its new value, and that takes its place in memory.
IN_PLACE = "tilewright.in_place"
#: On an argument: how a card holds it. It stays there between calls, and so does its new value.
RESIDENT = "tilewright.resident"
#: On a function that stands for several layers: their module path, with ``*`` for the number.
LAYER = "tilewright.layer"
#: On an entry: the most bytes that its intermediate values may take. Some are computed again to keep within it.
MEMORY_BUDGET = "tilewright.memory_budget"
_WEIGHT = "tilewright.weight"
_SUBROUTINE = "tilewright.subroutine"


def make_function(
    name: str,
    body: Block,
    results: Sequence[SSAValue],
    *,
    public: bool = False,
    tags: Sequence[Mapping[str, Attribute]] = (),
) -> func.FuncOp:
    """Closes the block with a return and makes it a function's body."""
    body.add_op(func.ReturnOp(*results))
    return func.FuncOp(
        name,
        (body.arg_types, [result.type for result in results]),
        Region(body),
        None if public else "private",
        arg_attrs=ArrayAttr([DictionaryAttr(dict(tag)) for tag in tags]) if any(tags) else None,
    )


def rebuilt(function: func.FuncOp, name: str, tags: Sequence[Mapping[str, Attribute]]) -> func.FuncOp:
    """A public function that takes over another's body, with a type that fits the body as it is now."""
    block, results = function.body.block, returned(function)
    assert block.last_op is not None
    block.erase_op(block.last_op)
    return make_function(name, function.body.detach_block(block), results, public=True, tags=tags)


def replace_function(old: func.FuncOp, new: func.FuncOp) -> None:
    assert old.parent is not None
    new.attributes.update(old.attributes)
    old.parent.insert_op_before(new, old)
    old.detach()


def add_tags(main: func.FuncOp, added: Sequence[Mapping[str, Attribute]]) -> None:
    """To the first arguments of an entry."""
    tags = [{**tag, **more} for tag, more in zip(tags_of(main), [*added, *[{}] * len(main.args)], strict=False)]
    main.arg_attrs = ArrayAttr(map(DictionaryAttr, tags))


def functions(module: ModuleOp) -> list[func.FuncOp]:
    return [op for op in module.ops if isinstance(op, func.FuncOp)]


def is_entry(function: func.FuncOp) -> bool:
    """Whether the runtime calls it; the private functions are the kernels that entries call."""
    return function.sym_visibility is None or function.sym_visibility.data == "public"


def as_subroutine(function: func.FuncOp) -> func.FuncOp:
    function.attributes[_SUBROUTINE] = UnitAttr()
    return function


def is_routine(function: func.FuncOp) -> bool:
    """Whether it calls kernels: it is an entry, or a subroutine that control flow runs."""
    return is_entry(function) or _SUBROUTINE in function.attributes


def in_place_tags(written: int, count: int) -> list[Mapping[str, Attribute]]:
    """For a function whose first results are the new values of its first arguments."""
    return [{IN_PLACE: INT64.encode(position)} if position < written else {} for position in range(count)]


def loop_body_tags(state: int, count: int) -> list[Mapping[str, Attribute]]:
    """The state is updated in place. The rest is the same in each iteration, as weights are in each call."""
    return [tag or {_WEIGHT: UnitAttr()} for tag in in_place_tags(state, count)]


def updates(function: func.FuncOp) -> dict[int, int]:
    """For each result that updates an argument in place, that argument's position."""
    return {decode(tag[IN_PLACE]): position for position, tag in enumerate(tags_of(function)) if IN_PLACE in tag}


def resident(function: func.FuncOp) -> dict[SSAValue, Any]:
    """The arguments that stay on a card, and how it holds each."""
    pairs = zip(function.args, tags_of(function), strict=True)
    return {argument: decode(tag[RESIDENT]) for argument, tag in pairs if RESIDENT in tag}


def kept_weights(function: func.FuncOp, inputs: int) -> list[int]:
    """The positions of the resident arguments that the program holds itself, where the caller passes so many inputs."""
    return [position for position, tag in enumerate(tags_of(function)) if RESIDENT in tag and position >= inputs]


def entries(module: ModuleOp) -> list[func.FuncOp]:
    return [function for function in functions(module) if is_entry(function)]


def returned(function: func.FuncOp) -> list[SSAValue]:
    terminator = function.body.block.last_op
    assert terminator is not None
    return list(terminator.operands)


#: Of a function's arguments, and of its results.
Types = tuple[list[Spec], list[Spec]]


def types_of(function: func.FuncOp) -> Types:
    return list(map(spec_of, function.args)), list(map(spec_of, returned(function)))


def argument_tag(name: str, kind: ArgumentType) -> dict[str, Attribute]:
    return {ARGUMENT_TYPE: ArgumentTypeAttr(kind), NAME: StringAttr(name)}


def tags_of(function: func.FuncOp) -> list[Mapping[str, Attribute]]:
    return [tag.data for tag in function.arg_attrs] if function.arg_attrs else [{} for _ in function.args]


def weights(function: func.FuncOp) -> Iterator[SSAValue]:
    """The arguments that stay the same from call to call."""
    for argument, tag in zip(function.args, tags_of(function), strict=True):
        kind = tag.get(ARGUMENT_TYPE)
        if _WEIGHT in tag or (isinstance(kind, ArgumentTypeAttr) and kind.data != ArgumentType.INPUT):
            yield argument


def constants(function: func.FuncOp) -> list[int]:
    """The positions of the arguments that are tagged as constants."""
    wanted = ArgumentTypeAttr(ArgumentType.CONSTANT)
    return [position for position, tag in enumerate(tags_of(function)) if tag.get(ARGUMENT_TYPE) == wanted]


def plain_tags(function: func.FuncOp) -> list[Mapping[str, Attribute]]:
    """The tags in built-in attributes alone, so that upstream MLIR can read the function."""
    fixed = set(weights(function))
    names = [{key: tag[key] for key in (NAME, IN_PLACE) if key in tag} for tag in tags_of(function)]
    return [tag | {_WEIGHT: UnitAttr()} if arg in fixed else tag for arg, tag in zip(function.args, names, strict=True)]

"""The last step of an import that has sparse values: from formulas to kernels, and from results to their parts."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from xdsl.dialects.builtin import UNKNOWN_LOC

from tilewright.dtypes import Size
from tilewright.errors import UnsupportedError
from tilewright.frontends.imported import Imported
from tilewright.frontends.parametric import parameter_sizes
from tilewright.graph.sparse.forms import Forms
from tilewright.graph.sparse.outline import has_sparse, outline
from tilewright.ir.functions import entries
from tilewright.ir.parameters.assumptions import LARGEST_DIMENSION, Assumptions, Range, assuming
from tilewright.ir.parameters.dialect import assumptions_of, declared
from tilewright.ir.parameters.sizes import expression_of, is_symbolic
from tilewright.ir.sparse import ROOM, Assemble, convert
from tilewright.ir.tensor import Tensor, building
from tilewright.runtime import structure
from tilewright.runtime.formats import Format, nearest_format
from tilewright.runtime.structure import Structure

_ROOM_PER_ENTRY, _LEAST_ROOM = 4, 1024


def _replace_leaves(form: Structure, leaves: Iterator[Structure]) -> Structure:
    if len(form) == 4:
        return [*form[:3], [_replace_leaves(child, leaves) for child in form[3]]]
    return next(leaves) if form[0] == "tensor" else form


def _outlined(imported: Imported, formats: Sequence[Format | None], room: Callable[[], Size]) -> Imported:
    function, forms, leaves = entries(imported.module)[0], Forms(), list[Structure]()
    end, count = function.body.block.last_op, structure.count(imported.signature.results)
    assert end is not None
    for number, x in enumerate(map(Tensor, end.operands)):
        wanted, natural = formats[number] if number < len(formats) else None, forms.encoding_of(x)
        if natural and number >= count:
            raise UnsupportedError(
                "a sparse value cannot be checked, or written to a dense tensor; make it dense first"
            )
        if natural and not wanted:
            wanted = replace(nearest_format(natural), is_canonical=True)
        if wanted:
            with building(end, getattr(x.value.owner, "location", UNKNOWN_LOC)):
                end.operands[number] = convert(x, wanted.encoding(x.rank)).value
        shape = tuple(repr(size) if is_symbolic(size) else size for size in x.shape)
        leaves.append(wanted.structure(shape) if wanted else ["tensor"])  # type: ignore[arg-type]
    outline(function, room)
    results = _replace_leaves(imported.signature.results, iter(leaves))
    return replace(imported, signature=replace(imported.signature, results=results))


def _first_room(imported: Imported, known: Assumptions) -> int:
    parts = [Tensor(op.operands[-1]) for op in imported.module.walk() if isinstance(op, Assemble)]
    stored = sum(known.example(expression_of(values.size)) for values in parts)
    return min(max(_ROOM_PER_ENTRY * int(stored), _LEAST_ROOM), LARGEST_DIMENSION)


def outline_sparse(imported: Imported, formats: Sequence[Format | None] = ()) -> Imported:
    """``formats`` has one for each result that is to be sparse. Any other that is sparse gets its nearest."""
    if not has_sparse(entries(imported.module)[0]):
        return imported
    known, original = assumptions_of(imported.module), None if imported.signature.shapes else imported.module.clone()
    if ROOM in known.ranges:
        raise UnsupportedError(f"a program with sparse tensors keeps the name {ROOM} for itself; rename that size")
    assumptions = Assumptions(known.ranges | {ROOM: Range(1, LARGEST_DIMENSION, _first_room(imported, known))})
    assumptions.conditions, assumptions.requirements, asked = known.conditions, known.requirements, list[Size]()

    def room() -> Size:
        asked.append(parameter_sizes([ROOM])[ROOM])
        return asked[-1]

    def again(sizes: Mapping[str, int]) -> Imported:
        others = {name: size for name, size in sizes.items() if name != ROOM}
        fresh = replace(imported, module=original.clone()) if original else imported.again(others)  # type: ignore[misc]
        return _outlined(fresh, formats, lambda: sizes[ROOM])

    with assuming(assumptions):
        made = _outlined(imported, formats, room)
    if not asked:
        del assumptions.ranges[ROOM]
    if not assumptions.ranges:
        return made
    shapes = made.signature.shapes or tuple(each.shape for each in made.signature.inputs)
    signature = replace(made.signature, shapes=shapes, has_room=bool(asked))
    return Imported(
        declared(made.module, assumptions), signature, made.weights, again if original or made.again else None
    )

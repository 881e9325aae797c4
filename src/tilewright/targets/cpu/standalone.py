"""What any program that runs with no Python needs: its prepared weights, and the places of a call's results."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, TypeVar

from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr

from tilewright.dtypes import Size
from tilewright.frontends.specializing import Parametric
from tilewright.ir.functions import ARGUMENT_TYPE, entries, tags_of
from tilewright.ir.parameters.assumptions import assuming
from tilewright.ir.parameters.dialect import assumptions_of
from tilewright.ir.text import to_text
from tilewright.loops.arena import aligned
from tilewright.runtime.arrays import Array
from tilewright.runtime.executable import Weights
from tilewright.runtime.limits import threads_for
from tilewright.runtime.saved import Saved
from tilewright.runtime.signature import Signature
from tilewright.runtime.status import InexactError
from tilewright.runtime.weights import read
from tilewright.targets.cpu.artifact import CpuArtifact
from tilewright.targets.cpu.header_sizes import specs_of
from tilewright.targets.cpu.image import Image
from tilewright.targets.cpu.runner import LoadedImage

_Artifact = TypeVar("_Artifact", bound=CpuArtifact)


def with_plain_inputs(build: _Artifact, signature: Signature) -> _Artifact:
    """An MLIR function's parameters come with each call, and C cannot tell whether they have changed."""
    if not signature.fixed:
        return build
    main = entries(module := build.module())[0]
    tags = [
        {key: value for key, value in tag.items() if key != ARGUMENT_TYPE or position not in signature.fixed}
        for position, tag in enumerate(tags_of(main))
    ]
    main.arg_attrs = ArrayAttr(map(DictionaryAttr, tags))
    return replace(build, ttir=to_text(module, generic=True))


class Prepared(NamedTuple):
    winograd: bool
    image: Image
    #: The main function's weights and state, by position.
    arrays: dict[int, Array]


def prepare_variants(build: CpuArtifact, source: Saved) -> Iterator[Prepared]:
    """The program; and if it uses Winograd's method, the same with direct sums, which C cannot compile later."""
    weights: Weights = dict(enumerate(source.weights, len(source.signature.inputs)))
    state = {position: read(weights.pop(position)) for position in source.signature.writes if position in weights}
    executables = []  # while the first lives, the second shares the weights that it has prepared
    for each in build, build.without_winograd():
        executables.append(LoadedImage(each.image, threads_for(build.options.threads)))
        with suppress(InexactError):
            yield Prepared(each.winograd, each.image, executables[-1].bind(weights).buffers | state)
        if not each.image.may_be_inexact:
            return


def example_of(build: CpuArtifact, signature: Signature) -> dict[str, int]:
    """The value of each parameter, in the order in which the code takes them."""
    if not signature.shapes:
        return {}
    with assuming(assumptions_of(module := build.module()).make_formal()):
        return dict(Parametric(module, signature, ()).example(can_import_again=False))


def quoted(text: str) -> str:
    return (
        '"'
        + "".join(chr(n) if 32 <= n < 127 and n not in b'"\\?' else f"\\{n:03o}" for n in text.encode(errors="replace"))
        + '"'
    )


class Wiring(NamedTuple):
    #: The buffer that the main function gets for each result.
    results: list[str]
    #: The target, the source and the bytes of each copy that follows a call which has succeeded.
    copies: list[tuple[str, str, Size]]
    #: What the results take of the workspace.
    used: Size


def wire_results(
    image: Image,
    signature: Signature,
    places: Mapping[int, str] | Sequence[str],
    outputs: Sequence[str],
    in_workspace: Callable[[int, Size], str],
) -> Wiring:
    """``places`` spells each argument, and ``in_workspace`` a result of some number at some offset."""
    given, updates, used, results = specs_of(image)[1], {pair[0]: pair[1] for pair in image.updates}, 0, list[str]()
    for number, spec in enumerate(given):
        if number in updates or number < len(outputs):
            results.append(places[updates[number]] if number in updates else outputs[number])
        else:
            results.append(in_workspace(number, used))
            used += aligned(spec.bytes)
    written = enumerate(signature.writes, len(results) - len(signature.writes))
    targets = [*enumerate(outputs), *((number, places[position]) for number, position in written)]
    return Wiring(results, [(to, results[n], given[n].bytes) for n, to in targets if to != results[n]], used)

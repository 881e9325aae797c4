"""The programs that a generator has made of its parametric step. `targets.generation` describes their state."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from xdsl.dialects.builtin import ModuleOp

from tilewright.api.program import Program
from tilewright.api.specializations import Specializations
from tilewright.api.variants import General, Variants
from tilewright.frontends.buckets import bucket_for
from tilewright.frontends.imported import Imported
from tilewright.ir.functions import add_tags, entries, in_place_tags, returned
from tilewright.targets.generation import CACHES, CHUNK, LOGITS, Lengths, LoadedStep, Steps

#: The parameters of a step: its users, the tokens that each feeds, and the positions in a cache.
SIZES = ("batch", "count", "capacity")
#: A cache's capacity is a multiple of this, so that a device can hold it in whole tiles.
LEAST_CAPACITY = 32
_SMALLEST_CACHE = 128


def whole_tiles(length: int) -> int:
    return -(-length // LEAST_CAPACITY) * LEAST_CAPACITY


def state_names(count: int) -> list[str]:
    caches = (f"{('keys', 'values')[number % 2]}_{number // 2}" for number in range(count - CACHES))
    return ["tokens", "position_ids", "positions", "logits", *caches]


def in_place(step: Imported) -> Imported:
    """A step whose results are the new state, as one that overwrites it."""
    count = len(step.signature.inputs)
    add_tags(entries(step.module)[0], in_place_tags(count, count))
    return replace(step, signature=replace(step.signature, results=["value", None], writes=tuple(range(count))))


def leave_out_logits(step: ModuleOp) -> None:
    """Makes a step a prefill, which changes only the caches."""
    main = entries(step)[0]
    assert main.body.block.last_op is not None
    main.body.block.last_op.operands = [*main.args[:CACHES], *returned(main)[CACHES:]]


def _loaded(program: Program) -> LoadedStep:
    return LoadedStep(program.inputs, program._executable, program._weights, program)


class StepPrograms(Steps):
    def __init__(self, variants: Variants, lengths: Lengths, specialize: Callable[..., None]) -> None:
        self.variants, self.lengths, self._specialize = variants, lengths, specialize
        self.vocabulary: int = variants.source.signature.inputs[LOGITS].shape[1]
        self._programs = Specializations[tuple[Program, LoadedStep]]()
        #: By whether it is for one user, and its tokens. One user's decode step has kernels for a single row.
        self._general: dict[tuple[bool, int], General | None] = {}
        if variants.target.takes_sizes:
            for is_alone, tokens in (True, CHUNK), (True, 1), (False, 1):
                fixed = ((SIZES[0], 1),) * is_alone + ((SIZES[1], tokens),)
                self._general[is_alone, tokens] = variants.general(fixed, partial(self._adapt, tokens))

    def _adapt(self, tokens: int, step: ModuleOp) -> None:
        self._specialize(step, is_prefill=tokens > 1)
        if tokens > 1:
            leave_out_logits(step)

    def _compile(self, batch: int, tokens: int, capacity: int) -> tuple[Program, LoadedStep]:
        imported = self.variants.at(tuple(zip(SIZES, (batch, tokens, capacity), strict=True)))
        if not imported.signature.writes:  # it was imported again
            imported = in_place(imported)
        self._adapt(tokens, imported.module)
        program = self.variants.program(imported, is_first=tokens == 1)
        return program, _loaded(program)

    def loaded(self, batch: int, tokens: int, capacity: int) -> LoadedStep:
        general = self._general.get((batch == 1, tokens))
        if general and (program := general.at(tuple(zip(SIZES, (batch, tokens, capacity), strict=True)))):
            return _loaded(program)
        return self._programs.get(key := (batch, tokens, capacity), partial(self._compile, *key))[1]

    def capacity(self, length: int) -> int:
        """Attention reads a whole cache, so one is at most twice as long as it must be."""
        return bucket_for(max(length, _SMALLEST_CACHE), whole_tiles(self.lengths.max_length))

    @property
    def longest(self) -> Program:
        """One user's decode step."""
        key = 1, 1, self.capacity(self.lengths.max_length)
        return self._programs.get(key, partial(self._compile, *key))[0]

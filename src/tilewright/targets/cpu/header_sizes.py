"""The parts of a C header that work out sizes: constants, or for a dynamic program formulas of its parameters."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

from tilewright.dtypes import Size, Spec
from tilewright.errors import UnsupportedError
from tilewright.ir.parameters.assumptions import in_force
from tilewright.ir.parameters.evaluator import Evaluator
from tilewright.ir.parameters.expression import IF, NUMBER, PARAMETER, Expression, parse
from tilewright.ir.parameters.sizes import expression_of, larger, size_of
from tilewright.targets.cpu.image import Image

_INFIX = {each: each for each in ("+", "-", "<", "<=", ">", ">=", "==", "!=")} | {"and": "&&", "or": "||"}
_FUNCTIONS = {"*": "times", "//": "over", "%": "rest", "min": "min", "max": "max"}
_ARITHMETIC = """/* The arithmetic of sizes. A product that no memory could hold sets *large. */
static inline int64_t {0}_times(int64_t a, int64_t b, int *large) {{
    double product = (double)a * (double)b;
    return product < 1e16 && product > -1e16 ? a * b : (*large = 1);
}}
static inline int64_t {0}_over(int64_t a, int64_t b) {{ return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0; }}
static inline int64_t {0}_rest(int64_t a, int64_t b) {{ return a - {0}_over(a, b) * b; }}
static inline int64_t {0}_min(int64_t a, int64_t b) {{ return a < b ? a : b; }}
static inline int64_t {0}_max(int64_t a, int64_t b) {{ return a > b ? a : b; }}

"""


def _size(text: str) -> Size:
    return size_of(parse(text, is_ours=True))  # type: ignore[no-any-return]


def specs_of(image: Image) -> tuple[list[Spec], list[Spec]]:
    """Of its arguments and its results, for any sizes."""
    if (formulas := image.formulas) is None:
        return image.arguments, image.results
    arguments, results = (
        [Spec(tuple(map(_size, shape)), spec.dtype) if shape else spec for spec, shape in zip(*pair, strict=True)]
        for pair in ((image.arguments, formulas.arguments), (image.results, formulas.results))
    )
    return arguments, results


def memory_of(images: Sequence[Image]) -> tuple[Size, Size]:
    """The arena, and the scratch memory for one thread, that any of the images can run in."""
    if images[0].formulas is None:
        return max(x.main.arena_bytes for x in images), max(x.scratch_bytes[x.main.symbol] for x in images)
    formulas = [image.formulas for image in images if image.formulas]
    scratch = (_size(text) for each in formulas for text in each.scratch_bytes)
    return reduce(larger, (_size(each.arena_bytes) for each in formulas)), reduce(larger, scratch, 0)


@dataclass(frozen=True)
class SizesInC:
    name: str
    #: Each parameter's value in the example, in the order in which the code takes them.
    example: Mapping[str, int]

    @property
    def variables(self) -> dict[str, str]:
        return {name: f"size_{name if name.isascii() else number}" for number, name in enumerate(self.example)}

    @property
    def arithmetic(self) -> str:
        return _ARITHMETIC.format(self.name) * bool(self.example)

    def in_example(self, size: Size) -> int:
        return Evaluator(self.example)(expression_of(size))  # type: ignore[no-any-return]

    def __call__(self, size: Size | Expression) -> str:
        kind, operands, held = (formula := size if isinstance(size, Expression) else expression_of(size)).data
        parts = list(map(self, operands))
        if kind in (NUMBER, PARAMETER):
            return str(held) if kind == NUMBER else self.variables[held]
        if kind in _FUNCTIONS:
            return f"{self.name}_{_FUNCTIONS[kind]}({', '.join([*parts, *['&large'] * (kind == '*')])})"
        if kind in ("neg", "not"):
            return f"({'-' if kind == 'neg' else '!'}{parts[0]})"
        if kind not in (*_INFIX, IF):
            raise UnsupportedError(f"a C header cannot work out the size {formula.text}")
        return "({} ? {} : {})".format(*parts) if kind == IF else f"({parts[0]} {_INFIX[kind]} {parts[1]})"

    def counters(self, counts: Mapping[str, Size]) -> Iterator[str]:
        """For each tensor, a function that gives its elements; or -1 for sizes that are too large."""
        declared = ", ".join(f"int64_t {each}" for each in self.variables.values())
        unused = "".join(f"(void){each}; " for each in self.variables.values())
        for tensor, count in counts.items() if self.example else ():
            yield f"static inline int64_t {self.name}_{tensor}_size({declared}) {{"
            yield from ("    int large = 0;", f"    {unused}int64_t count = {self(count)};")
            yield from ("    return large ? -1 : count;", "}", "")

    def conditions(self, images: Sequence[Image]) -> list[Expression]:
        """What the model requires of its sizes, and what the code has taken for granted."""
        texts = (text for image in images if image.formulas for text in image.formulas.conditions)
        return list(dict.fromkeys([*in_force().requirements, *(parse(text, is_ours=True) for text in texts)]))

    def measures(self, images: Sequence[Image], totals: Mapping[str, Size], counts: Sequence[Size]) -> Iterator[str]:
        """Statements that refuse the sizes which the code cannot serve, and then define the totals."""
        if not self.example:
            yield "    int64_t *sizes = NULL;"
            yield from (f"    const size_t {name} = {total}u;" for name, total in totals.items())
            return
        known, refusal = in_force(), f"return {self.name.upper()}_BAD_SIZE;"
        yield from (f"    int64_t sizes[] = {{{', '.join(self.variables.values())}}};", "    int large = 0;")
        for name, each in self.variables.items():
            yield f"    if ({each} < {known.ranges[name].least} || {each} > {known.ranges[name].most}) {refusal}"
        yield from (f"    if (!{self(holds)}) {refusal}" for holds in self.conditions(images))
        yield from (f"    (void){self(count)};" for count in dict.fromkeys(counts) if not isinstance(count, int))
        yield from (f"    const size_t {name} = (size_t){self(total)};" for name, total in totals.items())
        yield f"    if (large) return {self.name.upper()}_NO_MEMORY;"

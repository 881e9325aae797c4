"""Each TTIR op's values against torch. The cases of a family share one compiled program."""

import pytest
from frontends.ttir import attention_cases as attention
from frontends.ttir import layer_cases as layers
from frontends.ttir import op_table
from frontends.ttir import plain_cases as plain
from frontends.ttir.cache_cases import WRITES
from frontends.ttir.mesh_cases import on_mesh
from frontends.ttir.programs import assert_cases, case, ints, randn

from tilewright.frontends.ttir.table import SPELLINGS

# What is left of these when chance is taken away. test_random.py has their statistics.
CERTAIN = [
    case("rand", lambda: ints([[3, 3]]), size=[1, 2], low=3.0, high=4.0),
    case("dropout", lambda x: x * 2, plain.Y, prob=0.0, scale=2.0),
    case("sampling", lambda x, names, *_: names.gather(1, x.argmax(1, True))[:, 0], plain.Y, plain.A, ints([1] * 3),
         randn(3).abs(), randn(3).abs()),
]  # fmt: skip
OLDER = plain.OLDER_PLAIN + layers.OLDER_LAYERS + attention.OLDER_ATTENTION
FAMILIES = {
    "unary": plain.UNARY,
    "binary": plain.BINARY,
    "mixed types": plain.MIXED_TYPES,
    "reductions": plain.REDUCTIONS,
    "creation": plain.CREATION,
    "movement": plain.MOVEMENT,
    "products": layers.PRODUCTS,
    "norms": layers.NORMS,
    "convolutions": layers.CONVOLUTIONS,
    "pools": layers.POOLS,
    "quantization": layers.QUANTIZATION,
    "prefill": attention.PREFILL,
    "decode": attention.DECODE,
    "training": attention.TRAINING,
    "heads": attention.HEADS,
    "certain": CERTAIN,
}


@pytest.mark.parametrize("family", FAMILIES)
def test_values(family):
    assert_cases(FAMILIES[family])


def test_older_spellings():
    assert_cases(OLDER, destinations="tensor.empty")


def test_destinations_are_not_taken_for_optional_operands():
    chosen = {"concat", "linear", "layer_norm", "rms_norm", "sort", "split_query_key_value_and_split_heads"}
    cases = [each for family in FAMILIES.values() for each in family if each.op in chosen]
    assert_cases([*cases, *attention.PREFILL[:3], *attention.DECODE[:1], layers.CONVOLUTIONS[3]], "ttir.empty")


def test_every_spelling_has_a_case():
    cases = [*OLDER, *WRITES, *on_mesh((2, 2)), *(each for family in FAMILIES.values() for each in family)]
    cases.append(case("mesh_shard", None))  # it deals out the operands of each case for a mesh
    for name, forms in SPELLINGS.items():
        marks = {form.having for form in forms}
        seen = {next(iter(marks & set(each.attributes)), None) for each in cases if f"ttir.{each.op}" == name}
        assert seen == marks, f"{name} has no case"


def test_the_manual_lists_the_ops_as_they_are():
    assert op_table.PAGE.read_text() == op_table.current_page(), "run python tests/frontends/ttir/op_table.py"

"""Each op gives the values that ``mlir-runner`` gives, in each of the forms that upstream reads or prints."""

import pytest
from frontends.linalg import named_cases, scalar_cases, written_cases
from frontends.linalg.runner import FORMS, assert_match_upstream, differences, needs_upstream

pytestmark = needs_upstream
FAMILIES = scalar_cases.FAMILIES | named_cases.FAMILIES | written_cases.FAMILIES


def cases(name):
    family, argument = FAMILIES[name]
    return list(family(argument))


@pytest.mark.sample(
    *("arith-i1-written", "arith-i64-generic", "arith-bf16-printed", "math-f32-written", "casts-i8-written"),
    *("casts-f32-generic", "products-f32-printed", "pools-i8-written", "variants-written", "elementwise-written"),
    *("programs-written", "programs-generic"),
)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("family", FAMILIES)
def test_ops(family, form):
    assert_match_upstream(cases(family), form)


def test_the_oracle_notices_a_wrong_op():
    functions = [f for f in cases("arith-i8") if f.name in ("maxsi i8", "maxui i8")]
    assert list(differences(functions, change=lambda text: text.replace("maxui", "maxsi"))) == ["maxui i8"]

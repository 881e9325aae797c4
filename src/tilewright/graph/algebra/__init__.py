"""Rewrites by the algebra of real numbers, which floats obey only roughly. So each must be asked for."""

from tilewright.graph.algebra.accurate import MakeAccurate
from tilewright.graph.algebra.alternatives import AddAlternatives, CreateClasses
from tilewright.graph.algebra.costs import CostModel
from tilewright.graph.algebra.extract import Extract
from tilewright.graph.algebra.saturate import Saturate
from tilewright.graph.recognise import Recognise
from tilewright.ir.passes import Pass
from tilewright.options import Options


def algebra_passes(options: Options, costs: CostModel) -> list[Pass]:
    """Softmax and the norms are recognised first, so that they stay whole."""
    rules = tuple(options.rules or ())
    return [
        Recognise(enabled=options.uses_algebra),
        CreateClasses(enabled=options.saturate),
        AddAlternatives(enabled=False),
        Saturate(rules, enabled=options.saturate),
        Extract(costs, enabled=options.saturate),
        MakeAccurate(rules, enabled=options.accurate),
    ]

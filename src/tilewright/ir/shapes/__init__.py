"""Shape rules of TTIR ops. Each serves to build the op and to verify it, and raises ValueError with its reason.

They demand what tt-mlir's verifiers demand, so that it reads what we print.
"""

from tilewright.ir.shapes.basic import *  # noqa: F403
from tilewright.ir.shapes.meshes import *  # noqa: F403
from tilewright.ir.shapes.transformer import *  # noqa: F403
from tilewright.ir.shapes.windows import *  # noqa: F403

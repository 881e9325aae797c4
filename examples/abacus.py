"""A target that a package might add: a device with memory of its own, which can only add and multiply f32 tensors."""

import attrs
import numpy as np

from tilewright.options import SWITCH, Group, Options, option
from tilewright.targets.offload import OffloadDevice, OffloadTarget

KERNELS = {"ttir.add": np.add, "ttir.multiply": np.multiply, "ttir.matmul": np.matmul}


@attrs.frozen(kw_only=True, slots=False)
class AbacusOptions(Options):
    verbose: bool = option(Group.RUN, SWITCH, False, "Prints each launch.")


class AbacusDevice(OffloadDevice):
    """A buffer is a `memoryview`, which the host's code cannot mistake for an array."""

    def __init__(self, verbose):
        self.verbose = verbose

    def allocate(self, count):
        return memoryview(bytearray(count))

    def wrap(self, array):
        return memoryview(bytearray(array.tobytes()))

    def read(self, buffer):
        return np.frombuffer(bytearray(buffer), np.uint8)

    def copy(self, source, target):
        target[:] = source

    def launch(self, kernel, buffers):
        function, shapes = kernel
        left, right, result = (
            np.frombuffer(x, np.float32).reshape(shape) for x, shape in zip(buffers, shapes, strict=True)
        )
        function(left, right, out=result)
        if self.verbose:
            print(function.__name__, list(result.shape))


class Abacus(OffloadTarget):
    title = "the abacus"
    options = AbacusOptions

    def refusal(self, op):
        if op.name not in KERNELS or any(op.settings.values()):  # a matmul may ask for transposes
            return "the abacus only adds and multiplies"
        return None if str(op.results[0].type.element_type) == "f32" else "the abacus has only f32"

    def kernel(self, op):
        return KERNELS[op.name], [value.type.get_shape() for value in (*op.operands, *op.results)]

    def device(self, options):
        return AbacusDevice(options.verbose)

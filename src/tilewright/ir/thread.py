"""The thread dialect: what one thread of a GPU's block does. Targets that have no tiles of their own start from it.

Values are i1, i32, f32 and f64, and offsets are in bytes. Every thread of a block takes the same turns of each loop.
A kernel takes the buffers of its blocks' function, and then one for its status if it may fail.
"""

from xdsl.ir import Dialect

from tilewright.ir.definition import define_loosely

#: On a kernel: the threads in each block.
THREADS = "thread.count"

# The thread's number in its block, and the block's in the grid.
Id, BlockId = define_loosely("thread.id"), define_loosely("thread.block_id")
# A size that comes at run time.
Size = define_loosely("thread.size", "of")
Constant = define_loosely("thread.constant", "value")
# Gives a buffer that the block's threads share. `start` is its place in their memory, once it has one.
Shared = define_loosely("thread.shared", "start")
# Takes a buffer and an offset, which is not negative. Gives the words that lie `plus` bytes further on.
Load = define_loosely("thread.load", "plus", "bytes")
# Takes the same, a mask, and the words. With a `combiner`, it updates one word atomically.
Store = define_loosely("thread.store", "plus", "bytes", "combiner")
# Waits for all the block's threads, and their accesses of shared memory. With `loads`, for their other loads too.
Barrier = define_loosely("thread.barrier", "loads")
# Gives its operand in the thread of this wave whose number differs by `xor`.
Shuffle = define_loosely("thread.shuffle", "xor")
# Takes a thread's words of a matrix unit's first operand, of its second, and of the sums. Gives the new sums.
Matrix = define_loosely("thread.matrix", "unit")
# A fragment is a matrix that a wave holds in a way that only the driver knows. Its `stride` is in bytes.
LoadFragment = define_loosely("thread.load_fragment", "stride", "role")
StoreFragment = define_loosely("thread.store_fragment", "stride")
# Takes the fragments of the left operand, the right one and the sums. With no operands, it gives sums that are 0.
MultiplyFragments = define_loosely("thread.multiply_fragments")
# As in the block dialect.
Loop, Yield = define_loosely("thread.loop"), define_loosely("thread.yield")

# These mean what they do in `arith` and `math`, and the float ones keep infinity and NaN.
_STANDARD = """addi subi muli divui andi ori xori shli shrui shrsi minsi maxsi minui maxui cmpi select bitcast
addf subf mulf divf fma negf absf maxnumf minnumf cmpf sqrt exp floor ceil trunc sitofp uitofp fptosi fptoui
extf truncf"""
# The high word of an unsigned product; an f64 from its two words, and those; and an f32 from and to the bits of an f16.
_OWN = "mulhi join low high from_half to_half"
FUNCTIONS = {name: define_loosely(f"thread.{name}", "predicate") for name in f"{_STANDARD} {_OWN}".split()}

_FRAGMENTS = LoadFragment, StoreFragment, MultiplyFragments
_OPS = [Id, BlockId, Size, Constant, Shared, Load, Store, Barrier, Shuffle, Matrix, *_FRAGMENTS, Loop, Yield]
THREAD = Dialect("thread", [*_OPS, *FUNCTIONS.values()])

"""Whether a file of `ttir/invalid` is rejected for the reasons that it states, and for no others.

Our diagnostics have their own wording, so a table says which of ours means the same as which of tt-mlir's.
"""

import re

from tilewright.cli.modules import import_parts
from tilewright.frontends.mlir import program as mlir
from tilewright.options import Options

_STATED = re.compile(r"//\s*(?:CHECK:\s*(?:error:\s*)?|expected-error\s*(?:@([-+]\d+))?\s*\{\{)'?(ttir\.\w+)' op(.*)")
_WINDOW = "kernel|stride|dilation|output padding|padding"
_RESULT_SHAPE = (
    r"^output must be|^scalar output|rank of (query/key/value )?output|same rank as the input|output tensor rank"
    r"|^input and output must have (the )?same shape|^expected (\w+ )?(output|shape)|^(output|result) shape"
    r"|does not (broadcast|repeat) to output|output tensor('s flattened| height)|dimension of the output tensor"
    r"|^mismatch (in dimension \d+ of the output|between expected output)|channels from the output tensor"
    r"|must remain the same between input and output|batch size of input and output|must match the output tensor shape"
    r"|indices (shape does not match|must have the same shape)"
)

#: A pattern of their words, and one of ours, in which ``{0}`` is what their first group matched.
SAME_MEANING = [
    (r"^$", r"."),  # the file names only the op
    (_RESULT_SHAPE, r"^gives the shape"),
    (r"same rank as the input", r"result to have rank"),
    (r"^size argument does not match", r"result to have the shape"),
    (r"output tensor must have the same element type", r"^gives elements of"),
    (r"^sorted tensor type does not match", r"needs operands of one type"),
    (r"expected (\d+) results", r"^has {0} results"),
    (r"requires a single operand", r"takes the operands \(\w+\)"),
    (r"expected \d+ operands, but found (\d+)", r"takes the operands .* but has {0}"),
    # Ranks, dimensions and element types.
    (r"^(input|weight|bias|sparsity|batch index)(?: tensor)? must be a (\d)d", r"its {0} to have rank {1}"),
    (r"^input ([ab]) must be (?:at least )?a (4)d", r"its {0} to have rank {1}"),
    (r"rank of input tensor is (\d), got rank (\d)", r"its input to have rank {0}, not {1}"),
    (r"must be at least a 1d tensor", r"of rank 1 or more|has no dimension -?\d+ at rank 0"),
    (r"must have at least 2 dimensions", r"input of rank \d or more"),
    (r"rank between (\d) and (\d)", r"rank {0} to {1}"),
    (r"begins and ends must be 1d", r"its (begins|ends) to have rank 1"),
    (r"input tensors must have the same rank", r"inputs of one rank"),
    (r"index tensor must have the same rank", r"its index to have rank"),
    (r"^(?:invalid|reduce) dimension (?:index )?(-?\d+)", r"has no dimension {0} at"),
    (r"^(?:specified |all )?dimension.* got(?::| dim =| dimension:?)? (-?\d+)", r"has no dimension {0} at"),
    (r"^dimension attribute must be within input rank", r"has no dimension"),
    (r"dimensions should be unique|dimensions are not unique", r"repeats a dimension"),
    (r"^(index|batch index|indices) (?:tensor|result) must .*integer", r"needs integers in its {0}"),
    (r"same bit width", r"types of one width"),
    # Moving elements.
    (r"is not broadcast compatible|are not broadcast compatible", r"^cannot broadcast"),
    (r"input tensor rank of (\d) does not match output", r"needs {0} values in broadcast_dimensions"),
    (r"same dimensions, except for dimension (\d)", r"equal sizes outside dimension {0}"),
    (r"number of repeat dimensions (\d)", r"values in repeat_dimensions, not {0}"),
    (r"^repeat dimension .* greater than 0|^repeats attribute", r"needs positive repeat"),
    (r"number of elements .* must be the same", r"^cannot turn"),
    (r"at most one -1", r"-1 twice"),
    (r"all dimensions must be >= 0", r"negative size"),
    (r"^begins, ends, and step", r"values in (begins|ends|step)|its (begins|ends) to have the shape"),
    (r"^invalid (begin|end) index for dimension (\d).* got (-?\d+)", r"^{0}s at {2}, outside dimension {1}"),
    (r"step value for dimension (\d) cannot be zero", r"step of 0 in dimension {0}"),
    (r"^for \w+ step.* dimension (\d).* step: (-?\d+)", r"^cannot go from .* by {1} in dimension {0}"),
    # Windows and products.
    (rf"^expected integer.* tuple of size (\d) for ({_WINDOW})", r"^needs one integer .* for {1}, not {0}"),
    (r"^expected integer.* tuple of size (\d)$", r"^needs one integer .*, not {0}"),
    (rf"^({_WINDOW}).* must be (?:> |greater than )0", r"needs {0} to be at least 1"),
    (rf"^({_WINDOW}).* must be (?:>= |greater or equal than )0", r"needs {0} to be at least 0"),
    (r"^scale factors .* positive", r"needs scale_factor to be at least 1"),
    (r"^expected modes", r"needs the mode"),
    (r"number of (input|output) channels .*divisible by the number of groups", r"cannot share \d+ {0} channels"),
    (r"number of input channels.* must match .* weight tensor", r"channels for weights that take"),
    (r"number of output channels per group must match", r"output channels for weights that give"),
    (r"channels in the bias tensor|^mismatch in bias", r"has a bias of"),
    (r"effective kernel size \((\d+)", r"window of {0} that does not fit"),
    (r"output size is too small", r"so much padding"),
    (r"input tensor's flattened dimension \((\d+)", r"has {0} pixels flattened"),
    (r"batch dimension must remain the same", r"average over its batch"),
    (r"a\[-1\]\((\d+)\) and b\[-2\]\((\d+)\)", r"contracts {0} with {1}"),
    (r"at least one of is_input", r"one of its inputs to be sparse"),
    (r"input b first dimension must be 1", r"its b to have the shape \[1,"),
    (r"^nnz must be greater", r"positive nnz"),
    # Meshes.
    (r"^(input)_tensor must be a 4d", r"its {0} to have rank 4"),
    (r"^expert_(\w+) must be a 4d", r"its expert[ _]{0} to have rank 4"),
    (r"^(num_\w+) must be positive", r"needs a positive {0}"),
    (r"^(\w+) must be a positive multiple of 32", r"needs its {0} to be a positive multiple of 32"),
    (r"^cluster_axis must be 0 or 1", r"needs the cluster axis 0 or 1"),
    (r"^invalid dimension for all gather.* gather_dim = (-?\d+)", r"has no dimension {0} at"),
    (r"^invalid reduction type", r"needs the reduce type"),
    (r"rank of (source target pairs) must be 2", r"its {0} to have rank 2"),
    (r"^(replica_groups) must be a 2d", r"its {0} to have rank 2"),
    (r"duplicate 'src' or 'dest'", r"repeats a source or a target"),
    (r"^input and output must have the same type", r"^gives the shape"),
    (r"^replica_groups values must be positive", r"negative chip"),
    (r"^replica_groups must not contain duplicate", r"repeats a chip"),
    (r"^replica_groups values must be in the range \[0, (\d+)", r"hold the chips 0 to {0}"),
    # The rest.
    (r"^k should be between.* got: (\d+)", r"needs k from .*, not {0}"),
    (r"'low' value must be <", r"low to be below high"),
    (r"normalized_shape cannot be empty", r"normalized_shape that is not empty"),
    (r"^normalized_shape (has more|dimensions must match)", r"which is not how"),
    (r"^(weight|bias) tensor shape must match", r"its {0} to have the shape"),
    (r"equal to input batch \((\d+)\), got (\d+)", r"batch index to have the shape \[{0}\], not \[{1}\]"),
    (r"no batch_idx_tensor is provided, got (\d+)", r"needs a batch index for a batch of {0}"),
    (r"^axis value (\d+) is out", r"no quantized axis {0} at"),
    (r"number of scales \((\d+)\).*axis \((\d+)", r"has {0} scales for an axis of size {1}"),
    (r"^zero point (\d+) is out", r"zero point {0}, outside"),
    (r"both be per-axis or both", r"both quantized for the tensor, or for one axis"),
    (r"batch must be statically 1 when no batch_idx", r"needs a batch index for a batch of"),
]
#: The types that no op takes are refused where they enter the function, before the op is reached.
REFUSED_ON_ENTRY = [
    (r"must be an integer or floating point type", r"complex arguments"),
]


def _means(table, theirs, ours):
    theirs, ours = theirs.strip(" }").lower(), ours.lower()
    found = ((re.search(pattern, theirs), wanted) for pattern, wanted in table)
    return any(
        match and re.search(wanted.format(*((group or "").replace(" ", "[ _]") for group in match.groups())), ours)
        for match, wanted in found
    )


def require_rejected(path):
    """In each part of the file, the errors that it states and our diagnostics must pair off in order."""
    text, name = mlir.read_text(path)
    assert _STATED.search(text), "it states no error"
    for part in mlir.parts_of(text, name):
        stated, errors = list(_STATED.finditer(part.text)), import_parts([part], Options())[1]
        assert len(errors) <= len(stated), f"a part has more errors than it states: {errors[-1]}"
        assert len(errors) == len(stated), f"it is accepted in spite of: {stated[-1][0]}"
        for match, error in zip(stated, errors, strict=True):
            (offset, op, theirs), (blamed, _, ours) = match.groups(), str(error.reason).partition(" ")
            placed = offset is None or error.line == part.line + part.text.count("\n", 0, match.start()) + int(offset)
            op = op if f'"{op}"' in part.text else op.removesuffix("_unrolled")  # their pass made it
            on_op = blamed == op and placed and _means(SAME_MEANING, theirs, ours)
            on_entry = blamed.startswith("@") and _means(REFUSED_ON_ENTRY, theirs, ours)
            assert on_op or on_entry, f"line {error.line} says '{error.reason}' for '{theirs.strip()}'"

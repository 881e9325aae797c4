"""Says why a model could not be traced, and where."""

import linecache
import re
import traceback
from collections.abc import Sequence

from tilewright.errors import ExportError
from tilewright.frontends.torch.places import is_users_source


def explain(error: Exception, inputs: Sequence[str]) -> ExportError:
    if "Constraints violated" in str(error) or "ConstraintViolation" in type(error).__name__:
        said = re.sub(r"! For more information.*|\n\nThe error above occurred(.|\n)*", "", str(error)).strip()
        said = re.sub(r"L\['\w+'\](\[0\])?\[(\d+)\]", lambda found: inputs[int(found[2])], said)
        return ExportError(f"the model does not allow these dynamic_shapes: {said}")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users_source(frame.filename)]
    frames = [frame for frame in frames if (frame.filename, frame.name) != ("<string>", "<lambda>")]  # make_fx's own
    where = ""
    if frames:
        file, line = frames[-1].filename, frames[-1].lineno or 0
        where = f"\n  at {file}:{line}: {linecache.getline(file, line).strip()}"
    reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    if "DataDependent" in type(error).__name__ or "data-dependent" in str(error):
        reason = "a branch or a shape depends on a tensor's values"
    return ExportError(
        f"the model does not export as one graph: {reason}{where}\n"
        '  hint: torch.compile(model, backend="tilewright") compiles the parts around it and runs the rest eagerly'
    )

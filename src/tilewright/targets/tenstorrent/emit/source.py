"""The text of ``model.py``. A user's names get in only as identifiers that `Names` makes, or as quoted strings."""

import json
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from importlib import resources

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from tilewright.graph.const_eval import preparation_of
from tilewright.graph.hoist import has_sparse_kernel
from tilewright.graph.to_torch.layout import INDENT, WIDTH, called_from, listing, read_definitions, statement
from tilewright.graph.to_torch.torch_module import Names, support_for
from tilewright.graph.to_torch.torch_ops import type_name
from tilewright.ir.chips import Chip
from tilewright.ir.definition import decode
from tilewright.ir.functions import NAME, entries, functions, is_entry, kept_weights, resident, tags_of
from tilewright.ir.locations import module_path
from tilewright.options import ONE_CHIP, Mesh
from tilewright.runtime import structure
from tilewright.runtime.signature import Signature
from tilewright.targets.tenstorrent.buffers import L1_SMALL_BYTES
from tilewright.targets.tenstorrent.emit.calls import layout
from tilewright.targets.tenstorrent.emit.configs import dtype
from tilewright.targets.tenstorrent.emit.functions import FunctionWriter, as_tuple
from tilewright.targets.tenstorrent.memory.lifetimes import footprint
from tilewright.targets.tenstorrent.phases import trace_region_bytes

_PACKAGE = "tilewright.targets.tenstorrent.emit"
_RUNTIME, _MESH = read_definitions(_PACKAGE, "runtime.py.txt"), read_definitions(_PACKAGE, "mesh.py.txt")
_TRACES, _STATE = ((resources.files(_PACKAGE) / f"{name}.py.txt").read_text().strip() for name in ("traces", "state"))
_RESERVED = [*_RUNTIME, *_MESH, *re.findall(r"^(?:def|class) (\w+)", _TRACES, re.MULTILINE), "StatelessModel"]
_RESERVED += ["ttnn", "device", "prepared", "forward", "Path", "load_file", "probe", "traces", "for_chip"]


def _quote(text: str) -> str:
    return json.dumps(text) if text.isascii() else ascii(text)


@dataclass
class ModelFile:
    text: str = ""
    #: The program's arguments, by the names that it has for them.
    arguments: list[str] = field(default_factory=list)
    #: The op that each line of the text belongs to.
    ops: dict[int, Operation] = field(default_factory=dict)
    #: For each function that prepares weights: equal for those that do the same, in whichever program they are.
    fingerprints: dict[str, Hashable] = field(default_factory=dict)
    #: The host's functions that have sparse kernels. PyTorch cannot spell those, so the text has only stubs.
    sparse: list[func.FuncOp] = field(default_factory=list)

    def op_at(self, lines: Sequence[int]) -> Operation | None:
        """The innermost op of a traceback through these lines."""
        return next((self.ops[line] for line in reversed(lines) if line in self.ops), None)


def _runtime_for(text: str, *, on_mesh: bool) -> list[str]:
    """The parts of the runtime that the text uses, and those that every model has. The last is the class."""
    parts = {name: part for name, part in _RUNTIME.items() if name != "Model"}
    if on_mesh:  # its parts take the places of those with the same names
        parts = {"for_chip" if name == "for_card" else name: part for name, part in parts.items()} | _MESH
        parts["for_chip"] = parts["for_chip"].replace("def for_card(", "def for_chip(")
    return [*called_from(f"{text} open_device() version_of() Model()", parts | {"Model": _RUNTIME["Model"]}).values()]


def _preparation(callee: str, takes: Sequence[str], makes: Sequence[str]) -> str:
    if len(line := f"({callee}, {as_tuple(takes)}, {as_tuple(makes)})") < WIDTH - len(INDENT):
        return line
    lines = [f"{callee},"]
    for names in takes, makes:
        short = len(as_tuple(names)) < WIDTH - 2 * len(INDENT)
        lines += [f"{as_tuple(names)},"] if short else ["(", *(f"{INDENT}{name}," for name in names), "),"]
    return f"\n{INDENT}".join(["(", *(INDENT + line for line in lines), ")"])


def _stem(arguments: Sequence[str], sources: Sequence[int], prepared: SSAValue) -> str:
    """The name of the one weight that it is made from, or else of what it is for."""
    if len(sources) == 1:
        return arguments[sources[0]]
    user = min((use.operation for use in prepared.uses), key=lambda op: module_path(op.location))
    return f"{module_path(user.location)}_weight" if sources else "constant"


def model_source(
    module: ModuleOp,
    signature: Signature,
    chip: Chip,
    probed: Sequence[Operation] = (),
    *,
    traced: bool = False,
    mesh: Mesh = ONE_CHIP,
) -> ModelFile:
    """With ``probed``, the result of each of those ops passes through a function ``probe(number, tensor)``."""
    main, *preparing = entries(module)
    writer, source = FunctionWriter(module, chip, _RESERVED, probed, on_mesh=mesh != ONE_CHIP), ModelFile()
    names, keys, tags = writer.names(), Names(), tags_of(main)
    terms: dict[SSAValue, str] = {}
    takes: dict[str, str] = {}
    preparations: dict[tuple[str, tuple[int, ...]], dict[int, str]] = {}
    for argument, tag in zip(main.args, tags, strict=True):
        if made := preparation_of(tag):
            results = preparations.setdefault(made[:2], {})
            if made[2] not in results:
                results[made[2]] = _quote(keys.fresh(_stem(source.arguments, made[1], argument)))
            terms[argument] = f"prepared[{results[made[2]]}]"
            continue
        name = decode(tag[NAME])
        is_taken = name in source.arguments or name == "__metadata__"
        source.arguments.append(f"{name}#{argument.index}" if is_taken else name)
        if argument.first_use:
            terms[argument] = takes[source.arguments[-1]] = names.fresh(name)

    source.fingerprints = {each.sym_name.data: writer.fingerprint(each) for each in preparing}
    bodies = [*map(writer.preparation, preparing), *writer.forward(main, terms, names, [*takes.values()], traced)]
    on_host = [writer.host_function(function) for function in functions(module) if not is_entry(function)]
    source.sparse = list(filter(has_sparse_kernel, functions(module)))

    quoted = list(map(_quote, source.arguments))
    specs = (f"({each.shape}, {type_name(each._spec.dtype)})" for each in signature.inputs)
    inputs = [f"{name}: {spec}" for name, spec in zip(quoted, specs, strict=False)]
    steps = [_preparation(f, [quoted[n] for n in used], [*made.values()]) for (f, used), made in preparations.items()]
    kept = [
        f"{quoted[argument.index]}: ({dtype(held.format)}, {layout(held.layout)})"  # type: ignore[attr-defined]
        for argument, held in resident(main).items()
    ]
    state = set(kept_weights(main, len(signature.inputs)))
    needs = {"columns of cores": chip.columns, "rows of cores": chip.rows, "bytes of L1 a core": chip.l1_bytes}
    needs["bytes of DRAM"] = sum(footprint(main))
    settings = [
        *listing("NEEDS = {", [f'"{what}": {count:_}' for what, count in needs.items()], "}"),
        *[f"MESH = {mesh}  # rows and columns of chips, each of which needs the above"] * (mesh != ONE_CHIP),
        f"L1_SMALL_BYTES = {L1_SMALL_BYTES}",
        f"TRACE_REGION_BYTES = {trace_region_bytes(main) if traced else 0}",
        *listing("INPUTS = {", inputs, "}"),
        "# The inputs that are weights, and the arguments that a call writes.",
        *listing("PASSED_WEIGHTS = (", [quoted[n] for n in signature.fixed], ")"),
        *listing("WRITTEN = (", [quoted[n] for n in signature.writes if n not in state], ")"),
        *["# What stays on the card. Of these, `run` takes and gives the inputs as ttnn's tensors."] * bool(kept),
        *(listing("RESIDENT = {", kept, "}") if kept else ()),
        f"SEEDS = [{', '.join(quoted[len(quoted) - signature.seeded :])}]",
        f"RESULT_COUNT = {structure.count(signature.results)}",
        "",
        *(line for value, name in writer.constants.items() for line in statement(0, f"{name} = ", value)),
    ]
    tables = [
        *listing("FORWARD_TAKES = (", list(map(_quote, takes)), ")"),
        "# What depends only on the weights: the function that makes it, the weights that it takes, and what it makes.",
        *listing("PREPARATIONS = (", steps, ")"),
    ]
    code = ["\n".join(line for line, _ in body) for body in bodies]
    calling = "\n".join([*code, *on_host, _TRACES * traced, "upload() download()" * bool(kept)])
    *runtime, model = _runtime_for(calling, on_mesh=mesh != ONE_CHIP)
    if traced:
        model = f"{model.replace('class Model:', 'class UntracedModel:')}\n\n\n{_TRACES}"
    if state:
        model = f"{re.sub(r'(?m)^class Model(?=[:(])', 'class StatelessModel', model)}\n\n\n{_STATE}"
    imports, support = support_for("\n".join(on_host))
    imports.insert(imports.index("import torch"), "from pathlib import Path\n")
    imports += ["import ttnn", "from safetensors.torch import load_file"]
    head = "\n".join([_DOCSTRING.format(architecture=chip.architecture), *imports, "", *settings]).rstrip()
    source.text = "\n\n\n".join([head, *runtime, *writer.launchers.parts, *support, *on_host, ""])
    for body, text in zip(bodies, code, strict=True):
        source.ops |= {number: op for number, (_, op) in enumerate(body, source.text.count("\n") + 1) if op}
        source.text += text + "\n\n\n"
    source.text += "\n".join(tables) + f"\n\n\n{model}\n"
    return source


_DOCSTRING = '''"""A model for a Tenstorrent card ({architecture}), written by Tilewright.

device = model.open_device()
try:
    results = model.Model(device)(*inputs)
finally:
    ttnn.close_device(device)
"""
'''

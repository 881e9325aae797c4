"""The Python that launches a program: a function of tensors on the card, and a standalone module around it."""

from collections.abc import Callable, Mapping

from tilewright.graph.to_torch.layout import INDENT, listing, read_definitions, statement
from tilewright.graph.to_torch.torch_module import Names
from tilewright.ir import ttkernel
from tilewright.ir.ttkernel import COMPUTE, declared, name_of
from tilewright.ir.ttnn import FIDELITIES
from tilewright.kernels.formats import FORMATS, HOST_TYPES
from tilewright.kernels.metalium.cpp import Cpp, to_cpp

#: Each uses only those before it.
RUNTIME = read_definitions("tilewright.kernels.metalium", "launch.py.txt")
_LOCALS = ["ttnn", "torch", "device", "cores", "threads", "buffers", "semaphores", "memory_config", "run", "Path"]


def sources(program: ttkernel.Op) -> dict[str, Cpp]:
    """By the kind of thread."""
    return {thread["kind"]: to_cpp(program, thread) for thread in declared(program, ttkernel.Thread)}


def _held(op: ttkernel.Op) -> str:
    return f"ttnn.{FORMATS[op['format']].python}, ttnn.{op['layout'].upper()}_LAYOUT"


def _thread(program: ttkernel.Op, thread: ttkernel.Op, cpp: Cpp, source: str, names: Mapping[ttkernel.Op, str]) -> str:
    config = f"ttnn.{thread['kind'].title()}ConfigDescriptor()"
    if thread["kind"] == COMPUTE:
        config = (
            f"{config[:-1]}math_fidelity=ttnn.MathFidelity.{FIDELITIES[thread['math_fidelity']]}, "
            "math_approx_mode=False, "
            f"fp32_dest_acc_en={thread['fp32_dest_acc']}, dst_full_sync_en={thread['dst_full_sync']})"
        )
    keywords = {
        "tensors": cpp.tensors and f"[{', '.join(names[x] for x in cpp.tensors)}]",
        "coordinates": cpp.names_cores and f"noc_coordinates(device, {program['columns']}, {program['rows']})",
        "constants": cpp.compile_time_args,
        "per_core": {name: [value % 2**32 for value in op["values"]] for name, op in cpp.runtime_args.items()},
    }
    given = "".join(f", {key}={value}" for key, value in keywords.items() if value)
    return f"kernel_thread({source}, {config}, cores{given})"


def _names(program: ttkernel.Op, *taken: str) -> dict[ttkernel.Op, str]:
    names = Names([*RUNTIME, *_LOCALS, *taken])
    return {op: names.fresh(name_of(op)) for op in declared(program, ttkernel.Tensor)}


def function(program: ttkernel.Op, name: str, threads: Mapping[str, Cpp], source_of: Callable[[str], str]) -> str:
    """``source_of`` gives the Python for the C++ of a kind of thread."""
    names = _names(program, name, *map(source_of, threads))
    results = [op for op in names if op["is_result"]]
    takes = ["device", *(names[op] for op in names if op not in results), "memory_config=ttnn.DRAM_MEMORY_CONFIG"]
    lines = listing(f"def {name}(", takes, "):")
    for op in results:
        shape = [1] * (2 - len(op["shape"])) + list(op["shape"])
        made = f"ttnn.allocate_tensor_on_device(ttnn.Shape({shape}), {_held(op)}, device, memory_config)"
        lines += statement(1, f"{names[op]} = ", made)
    lines += statement(1, "cores = ", f"core_grid({program['columns']}, {program['rows']})")
    lists = {
        "buffers": [
            f"circular_buffer(cores, {op['index']}, ttnn.{FORMATS[op['format']].python}, "
            f"{op['pages']}, {op['page_bytes']})"
            for op in declared(program, ttkernel.CircularBuffer)
        ],
        "semaphores": [
            f"ttnn.SemaphoreDescriptor({op['index']}, core_ranges=cores, initial_value={op['initial']})"
            for op in declared(program, ttkernel.Semaphore)
        ],
        "threads": [
            _thread(program, op, threads[op["kind"]], source_of(op["kind"]), names)
            for op in declared(program, ttkernel.Thread)
        ],
    }
    for key, items in lists.items():
        lines += statement(1, f"{key} = ", f"[{', '.join(items)}]")
    tensors = list(names.values())
    tensors *= 1 + (len(tensors) == 1)  # generic_op wants an input too
    descriptor = "ttnn.ProgramDescriptor(threads, semaphores, buffers)"
    lines += statement(1, "", f"ttnn.generic_op([{', '.join(tensors)}], {descriptor})")
    return "\n".join([*lines, f"{INDENT}return {', '.join(names[op] for op in results)}"])


def as_string(text: str) -> str:
    """C++ from `to_cpp` is ASCII, and its strings have no quotes in them."""
    return f"r'''\n{text}'''"


def module(program: ttkernel.Op, *, embedded: bool = False) -> dict[str, str]:
    """The files of a folder, by name. With ``embedded``, ``kernel.py`` holds the C++ itself."""
    threads, name = sources(program), Names([*RUNTIME, *_LOCALS]).fresh(program["title"].lower())
    names, files = _names(program, name), {f"{kind}.cpp": cpp.text for kind, cpp in threads.items()}
    arguments, results = ([op for op in names if op["is_result"] == each] for each in (False, True))
    constants = [
        f"{kind.upper()} = "
        + (as_string(cpp.text) if embedded else f'Path(__file__).with_name("{kind}.cpp").read_text()')
        for kind, cpp in threads.items()
    ]
    takes = ", ".join(["device", *(names[op] for op in arguments)])
    run = [f"def run({takes}):", f'{INDENT}"""Takes torch tensors, and gives a tuple of them."""']
    for op in arguments:
        through = "float32" if FORMATS[op["format"]].block_bits else HOST_TYPES[op["format"]]
        upload = f"to_card({names[op]}, device, {op['shape']}, {_held(op)}, torch.{through})"
        run += statement(1, f"{names[op]} = ", upload)
    run += statement(1, f"{', '.join(names[op] for op in results)} = ", f"{name}({takes})")
    fetched = "".join(f"from_card({names[op]}, {op['shape']}, torch.{op['dtype']}), " for op in results)
    run += statement(1, "return ", f"({fetched})")
    head = _HEAD.format(architecture=program["architecture"], name=name) + "\n".join(constants)
    parts = [head, *RUNTIME.values(), function(program, name, threads, str.upper), "\n".join(run)]
    return ({} if embedded else files) | {"kernel.py": "\n\n\n".join(parts) + "\n"}


_HEAD = '''"""A kernel for a Tenstorrent card ({architecture}), written by Tilewright.

`run(device, *tensors)` takes torch tensors, and `{name}` takes tensors that are already on the card.
"""

from pathlib import Path

import torch
import ttnn

'''

"""A compiled program: call it, inspect it, save it."""

import os
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.api.shortcut import MISSED, Shortcut, shortcut_for
from tilewright.errors import CallError, OptionError, needing
from tilewright.options import Budget
from tilewright.runtime import memory, saved, structure
from tilewright.runtime.arrays import Array, as_numpy, dense, is_on_gpu, is_torch, overlapping, owned_by_torch, view_of
from tilewright.runtime.executable import Executable
from tilewright.runtime.files import as_path
from tilewright.runtime.gradients import needs_gradient, torch_results
from tilewright.runtime.locks import ForkSafeLock
from tilewright.runtime.signature import Input, Signature
from tilewright.runtime.state import State, overlap_error, require_writable
from tilewright.runtime.weights import FrozenWeight, LiveWeight, Weight, refresh
from tilewright.targets import Artifact, Device, target_for
from tilewright.targets.timing import Log, Timed, Trial

if TYPE_CHECKING:
    from tilewright.tune.tuner import Adviser, Outcome, Progress

Example = tuple[tuple[Any, ...], dict[str, Any]]


class Program:
    """Made by `tilewright.compile` and `tilewright.load`. It may be called from several threads at once."""

    def __init__(self, source: saved.Saved, executable: Executable, device: Device, *, from_torch: bool) -> None:
        self._source, self._options, self._from_torch = source, executable.artifact.options, from_torch
        self._device, self._executable = device, executable
        signature = self._signature = source.signature
        weights = dict(enumerate(source.weights, len(signature.inputs)))
        #: What the caller's side must write. The executable itself keeps the rest of the state.
        self._writes = [position for position in signature.writes if position not in executable.kept]
        self._written_inputs = {position for position in self._writes if position not in weights}
        self._state = State(
            {position: weights.pop(position) for position in self._writes if position in weights}, weights
        )
        self._turn = ForkSafeLock() if self._state.weights or executable.kept else nullcontext()
        self._weights, self._result_count = weights, structure.count(signature.results)
        #: With ``freeze``, by position: the tensor that the last call passed as a weight, and the copy of it.
        self._passed: dict[int, tuple[Any, FrozenWeight]] = {}
        extras = signature.writes, signature.seeded, signature.fixed, signature.checks, signature.layouts
        self._is_plain = not any((*extras, signature.stores, signature.aliases, executable.kept))
        self._shortcut: Shortcut | None = None
        is_flat = [*signature.parameters.values()] == [["tensor"]] * signature.positional
        #: How many arguments there are, if each is one tensor and may be given by position.
        self._flat_count = signature.positional if is_flat else None

    @property
    def inputs(self) -> tuple[Input, ...]:
        """The ``name``, ``shape`` and NumPy ``dtype`` of each tensor that a call takes."""
        return self._signature.inputs

    def __repr__(self) -> str:
        return f"<tilewright.Program({', '.join(f'{each.name}: {each._spec}' for each in self.inputs)})>"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Program":
        return self  # as for a function

    def __reduce__(self) -> Any:
        raise OptionError("a program cannot be pickled; write it with save(), and read it with tilewright.load()")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the program. Torch tensors in give torch tensors out, and NumPy arrays give NumPy arrays."""
        if shortcut := self._shortcut:
            is_flat = len(args) == self._flat_count and not kwargs
            if (result := shortcut(args if is_flat else self._signature.tensors(args, kwargs))) is not MISSED:
                return result
        result = self._run(self._executable, args, kwargs)
        if self._is_plain and (launcher := self._executable.launcher(len(self._signature.inputs), self._weights)):
            tensors = self._signature.tensors(args, kwargs)
            self._shortcut = shortcut_for(launcher, self._signature.results, tensors) or shortcut
        return result

    def _at(self, signature: Signature, sizes: Mapping[str, int]) -> "Program | None":
        """For code that takes its sizes at run time: the same for others, unless it cannot serve those."""
        if (executable := self._executable.at(sizes)) is None:
            return None
        other = object.__new__(Program)
        vars(other).update(vars(self))
        other._signature, other._executable, other._shortcut = signature, executable, None
        return other

    def _serves(self, shapes: Sequence[tuple[int, ...]]) -> bool:
        return all(each.shape == shape for each, shape in zip(self.inputs, shapes, strict=True))

    def _logged(self, args: tuple[Any, ...], kwargs: dict[str, Any], log: Log) -> Any:
        return self._run(partial(self._timed, log=log), args, kwargs)

    def _seeded(self) -> list[Array]:
        if not self.inputs:
            return []
        from tilewright.graph.seeded import seeded

        return seeded(self._source.ttir, self._signature)

    def _trial(self, example: Example | None) -> Trial:
        """No result is written back, so the program's state and the example stay as they are."""
        tensors = self._signature.bind(*example) if example else self._seeded()
        _, arguments, weights = self._arguments(dict(enumerate(tensors)))
        arguments = {position: as_numpy(x) for position, x in arguments.items()}
        arguments |= {position: arguments[position].copy() for position in self._timed.written}
        return Trial(self._timed, arguments, weights, partial(_without_spare_room, self._signature.results))

    def _tune(
        self, budget: Budget, example: Example | None, progress: "Progress" = lambda share, doing: None
    ) -> "Outcome":
        adviser = _adviser(getattr(self._options, "tune_policy", None)) if budget.is_learned else None
        with needing("tune", "tuning"):
            from tilewright.tune.tuner import Tuner
        with memory.collecting(True):  # each trial leaves a module
            outcome = Tuner(self._trial(example), budget.seconds, progress, adviser, budget.explores).run()
        self._executable, self._shortcut = outcome.executable, None
        return outcome

    def _run(self, execute: Callable[..., Sequence[Array]], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        signature = self._signature
        tensors = dict(enumerate(inputs := signature.bind(args, kwargs)))
        gives_torch = any(map(is_torch, tensors.values())) if tensors else self._from_torch
        with self._turn:
            views, arguments, weights = self._arguments(tensors)
            results = execute(arguments, weights)
            if signature.checks:
                sides = results[self._result_count :]
                for each, actual, expected in zip(signature.checks, sides[::2], sides[1::2], strict=False):
                    each.require(as_numpy(actual), as_numpy(expected))
            self._write_back(tensors, views, results[len(results) - len(self._writes) :])
        returned = results[: self._result_count]
        given = list(torch_results(returned, inputs) if gives_torch else map(as_numpy, returned))
        for assign, index in signature.aliases:
            if is_torch(tensor := [*inputs, *given][index]):
                assign(tensor)
        return signature.store(structure.rebuild(signature.results, iter(given)), args, kwargs)

    def _write_back(self, tensors: dict[int, Any], views: dict[int, Array], values: Sequence[Array]) -> None:
        """Apart from updates in place, nothing is written until the call has succeeded."""
        changed = []
        for position, value in zip(self._writes, values, strict=True):
            if assign := getattr(self._state.weights.get(position), "assign", None):
                assign(owned_by_torch(value))
                continue
            if is_on_gpu(target := tensors[position]):
                if value is not target:
                    target.data.copy_(value)
            elif value is not views[position] and not np.may_share_memory(views[position], value := as_numpy(value)):
                np.copyto(views[position], value)
            if is_torch(tensors[position]) and not tensors[position].is_inference():
                changed.append(tensors[position])
        if changed:
            sys.modules["torch"].autograd.graph.increment_version(changed)

    def _arguments(self, tensors: dict[int, Any]) -> tuple[dict[int, Array], dict[int, Array], dict[int, Weight]]:
        """Adds the program's state to the tensors. Gives them as views and as dense arrays, and then the weights."""
        signature = self._signature
        views, (state, held) = {position: view_of(tensor) for position, tensor in tensors.items()}, self._state.found()
        self._check_writes(tensors, views)
        tensors |= state
        views |= held
        passed = {position: self._passed_weight(position, tensors[position]) for position in signature.fixed}
        weights = self._weights | passed if passed else self._weights
        views = {position: view for position, view in views.items() if position not in passed}
        memory.require(sum(view.nbytes for view in views.values() if not view.flags.c_contiguous), "its arguments")
        on_gpu = {n: self._executable.gpu_argument(self._name(n), tensors[n]) for n in views if is_on_gpu(tensors[n])}
        arguments = {position: on_gpu[position] if position in on_gpu else dense(x) for position, x in views.items()}
        if signature.checks:  # they are judged once the code has run, so that must write nothing of the caller's
            arguments |= {n: on_gpu[n].clone() if n in on_gpu else arguments[n].copy() for n in self._writes}
        for number, generator in enumerate(signature.generators or [None] * signature.seeded):
            arguments[len(signature.inputs) + len(self._source.weights) + number] = _draw_seed(generator)
        return views, arguments, weights

    def _name(self, position: int) -> str:
        return (self._state.weights.get(position) or self._signature.inputs[position]).name

    def _passed_weight(self, position: int, tensor: Any) -> Weight:
        """One that the caller passes, as to an MLIR function."""
        wanted, (last, frozen) = self._signature.inputs[position], self._passed.get(position, (None, None))
        if tensor is last and frozen is not None:
            return frozen
        weight = LiveWeight(wanted.name, wanted._spec, lambda: tensor)
        if not self._options.freeze:
            return weight
        self._passed[position] = tensor, (frozen := FrozenWeight(weight))
        return frozen

    def _per_op(self, /, *args: Any, **kwargs: Any) -> Sequence[Any]:
        with self._turn:
            return self._artifact.errors_by_op(
                *self._arguments(dict(enumerate(self._signature.bind(args, kwargs))))[1:]
            )

    def _with_weights(self, weights: Sequence[Weight]) -> "Program":
        executable = self._device.load(self._artifact)
        return Program(self._source._replace(weights=weights), executable, self._device, from_torch=self._from_torch)

    def _check_writes(self, tensors: dict[int, Any], views: dict[int, Array]) -> None:
        """Of the caller's own tensors."""
        inputs, writes = self._signature.inputs, [position for position in views if position in self._written_inputs]
        if writes:
            self._state.read.find()
        for position in writes:
            require_writable(name := inputs[position].name, views[position])
            if needs_gradient(tensors[position]):
                raise CallError(f"the model writes {name}, which needs a gradient; a program has no derivative")
            for weight in self._state.read.sharing(views[position]):
                raise overlap_error(name, weight)
        for pair in overlapping(views) if writes else ():
            written, other = pair if pair[0] in writes else pair[::-1]
            if written in writes:
                raise overlap_error(inputs[written].name, inputs[other].name)
        for position, view in views.items() if self._state.written.weights else ():
            for name in self._state.written.sharing(view):
                raise overlap_error(name, inputs[position].name)

    def ir(self, stage: str = "ttir") -> str:
        """The text of a stage, or with ``"torch"`` a PyTorch module.

        The CPU's stages are ttir, optimized, linalg, fused, schedule, vector, llvm and asm. After schedule a GPU has
        blocks, and then cuda_tile; or threads and spirv; or threads, amdgcn and asm.
        After vector, C++ has omp or raja, and then cpp.
        A card's are ttir, optimized, hoisted, unplanned, ttnn, python and simulated.
        """
        from tilewright.graph.to_torch.torch_module import torch_module_of

        if stage not in (stages := [*target_for(self._options.target).stages(self._options), "torch"]):
            raise OptionError(f"there is no stage {stage!r}; the stages are: {', '.join(stages)}")
        return torch_module_of(self._source) if stage == "torch" else self._artifact.text(stage)

    def changes(self) -> list[str]:
        """What ``saturate`` and ``accurate`` have changed, by source line, and why each search stopped."""
        from tilewright.ir.changes import changes_in

        return changes_in(self._artifact.text("optimized")) if self._options.uses_algebra else []

    @property
    def _artifact(self) -> Artifact:
        return self._executable.artifact  # type: ignore[no-any-return]

    @property
    def _timed(self) -> Timed:
        if not isinstance(self._executable, Timed):
            raise self._artifact.refuse("timing for a program with sparse tensors")
        return self._executable

    def emit(self, folder: str | os.PathLike[str], kind: str | None = None) -> None:
        """Writes a program that needs no Tilewright.

        For a card or a GPU, ``"python"`` gives ``model.py`` and ``weights.safetensors``, with what they need. For the
        CPU, ``"object"`` gives ``model.o``, ``model.h`` and ``model.weights``. For OpenMP or RAJA, ``"cpp"`` gives
        ``model.cpp`` with its headers and weights. A path such as ``out/net.o`` or ``out/net.cpp`` gives them another
        name. By default the kind is the target's own.
        """
        self._emit(folder, kind, self._source)

    def _emit(self, folder: str | os.PathLike[str], kind: str | None, source: saved.Saved) -> None:
        target = target_for(self._options.target)
        if (kind := kind or next(iter(target.emits), "anything")) not in target.emits:
            kinds = " or ".join(map(repr, target.emits)) or "nothing"
            raise OptionError(f"for {target.title}, emit writes {kinds}, and not {kind!r}")
        with self._turn:
            self._sync()
            target.emit(self._artifact, source, as_path(folder), kind)

    def report(self, profile: str | os.PathLike[str] | None = None) -> Any:
        """For a card: where each op runs, what L1 holds, and the estimated time. It reads no weights.

        ``profile`` is the CSV that tt-metal's profiler wrote of this program, to show beside the estimates.
        """
        return self._artifact.report(None if profile is None else as_path(profile))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the program, with its weights as they are now, to a file that `tilewright.load` reads."""
        self._save(path, self._source)

    def _save(self, path: str | os.PathLike[str], source: saved.Saved) -> None:
        with self._turn:
            self._sync()
            saved.save(as_path(path), source._replace(options=self._artifact.options_to_save()))

    def _sync(self) -> None:
        """Brings the state that a device keeps back into the program's weights."""
        with self._turn:
            self._executable.sync()

    def refresh(self) -> None:
        """For ``freeze=True``: takes the weights and the model's Python state as they are now."""
        refresh([*self._source.weights, *(weight for _, weight in self._passed.values())])


def _adviser(path: str | None) -> "Adviser":
    with needing("learn", 'tune="learned"'):
        from tilewright.tune.learned.policy import SHIPPED, Policy
    (policy := Policy.load(path or SHIPPED)).require_actions()
    return policy.advise


def _without_spare_room(form: structure.Structure, results: Sequence[Array]) -> Sequence[Array]:
    """What lies beyond a sparse result's entries is arbitrary, and must not be compared."""
    trimmed = list(results)
    for first, each in structure.sparse_forms(form):
        parts = slice(first + 1, first + structure.count(each))
        count, room = int(as_numpy(results[first])[-1]), len(results[first + 1])
        trimmed[parts] = [x[: count * (len(x) // max(room, 1))] for x in results[parts]]
    return trimmed


def _draw_seed(generator: Any) -> Array:
    """From torch if it is loaded, so that ``manual_seed`` makes a run repeatable."""
    if (torch := sys.modules.get("torch")) is None:
        return np.array(random.getrandbits(62), np.int64)
    return np.array(int(torch.randint(1 << 62, (), generator=generator, device="cpu")), np.int64)

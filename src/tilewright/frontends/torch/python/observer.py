"""Follows the Python code that a trace runs, through the profiling hook of the tracing thread alone."""

import builtins
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch

from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.python import bytecode
from tilewright.frontends.torch.python.changes import narrow
from tilewright.frontends.torch.python.copies import Copies, EscapedError
from tilewright.frontends.torch.python.opaque import traced_in
from tilewright.frontends.torch.python.origins import Role, is_installed, module_of, role_of
from tilewright.frontends.torch.python.reach import Reach
from tilewright.frontends.torch.python.refusals import check_builtin, check_function, refusal

_MODULE_CALL = torch.nn.Module._call_impl.__code__
_MODULE_GLOBALS = torch.nn.Module._call_impl.__globals__
_BY_NAME = {getattr, hasattr, setattr, delattr, vars, dir}
_WHOLE = {"__dict__", "attrgetter", "__getattribute__"}
_BRANCH = torch.SymBool.__bool__.__code__


def _is_anonymous(namespace: dict[str, Any]) -> bool:
    return getattr(sys.modules.get(str(namespace.get("__name__"))), "__dict__", None) is not namespace


class Observer:
    def __init__(self, copies: Copies) -> None:
        self.reach, self._copies = Reach(copies), copies
        #: The modules that were called, by their ids; and the paths of those that are running.
        self.called: dict[int, torch.nn.Module] = {}
        self.paths = [""]
        #: Equal functions of two modules have equal code, so this goes by the globals too.
        self._roles: dict[tuple[CodeType, int], Role] = {}
        #: What the model has found to be true of the sizes. Torch answers for sizes of 2 or more, and notes nothing.
        self.branches: list[Any] = []
        self._is_undecided = False
        #: By their ids, the globals that the model has made for ``eval`` or ``exec``.
        self._scratch: dict[int, dict[str, Any]] = {}
        self._importing: FrameType | None = None
        self._raised: BaseException | None = None

    @contextmanager
    def observing(self) -> Iterator[None]:
        """An error of the hook's is raised even if the model has caught it."""
        before: Any = sys.getprofile()
        sys.setprofile(self._event)
        try:
            yield
        finally:
            hook = sys.getprofile()
            sys.setprofile(None)
            before.enable() if hasattr(before, "enable") else sys.setprofile(before)  # cProfile's is no function
            if self._raised is not None:
                raise self._raised
        if hook != self._event:
            raise refusal("starts a profiler")
        if self._is_undecided:
            raise refusal("catches the error of a branch on a tensor's values")
        narrow(self.reach)

    def _role_of(self, frame: FrameType) -> Role:
        return self._roles.get((frame.f_code, id(frame.f_globals)), "machinery")

    def _event(self, frame: FrameType, event: str, argument: Any) -> None:
        try:
            if self._importing is not None:
                if event == "return" and frame is self._importing:
                    self._importing = None
                    self.reach.add(argument, getattr(argument, "__name__", ""))
            elif event == "call":
                self._call(frame)
            elif event == "c_call" and self._role_of(frame) != "machinery":
                self._builtin(frame, argument)
            elif event == "return" and frame.f_code is _MODULE_CALL:
                self.paths.pop()
            elif event == "return" and frame.f_code is _BRANCH and argument is None and self._is_users(frame.f_back):
                self._is_undecided = True
            elif event == "return" and frame.f_code in self.reach.cached and not list(traced_in(argument)):
                self.reach.add(argument, self.reach.cached[frame.f_code])
        except BaseException as error:
            self._raised = error
            raise

    def _call(self, frame: FrameType) -> None:
        code = frame.f_code
        check_function(frame)
        if code.co_name == "_find_and_load":
            self._importing = frame
        elif code is _BRANCH:
            self._branch(frame)
        elif (key := (code, id(frame.f_globals))) not in self._roles:
            self._roles[key] = role_of(frame)
            self._first_call(frame)
        if code is _MODULE_CALL:
            if id(module := frame.f_locals["self"]) in self._copies.copies:
                raise EscapedError(module)
            if isinstance(module, torch.jit.ScriptModule):
                raise UnsupportedError("the model holds TorchScript: give the Python module that it was made from")
            module = self._copies.original(module)
            self.called[id(module)] = module
            self.paths.append(self.reach.paths.get(id(module), self.paths[-1]))
        elif self._role_of(frame) != "machinery" and (
            not _WHOLE.isdisjoint(code.co_names) or bytecode.matches_classes(code)
        ):
            self._open(frame)

    def _is_users(self, frame: FrameType | None) -> bool:
        """Where torch and transformers branch on a size of 1, they choose between equal kernels."""
        frame = frame.f_back if frame and frame.f_code is torch.SymInt.__bool__.__code__ else frame
        is_known = module_of(frame).startswith(("torch.", "transformers."))
        return frame is not None and self._role_of(frame) == "model" and not is_known

    def _branch(self, frame: FrameType) -> None:
        if self._is_users(frame.f_back) and (node := frame.f_locals["self"].node).hint is not None:
            self.branches.append(node.expr if node.hint else ~node.expr)

    def _first_call(self, frame: FrameType) -> None:
        code, namespace, reach, role = frame.f_code, frame.f_globals, self.reach, self._role_of(frame)
        module = module_of(frame)
        if role == "machinery":
            if module.startswith(("tilewright.", "torch.utils._context")):  # these have the model in a closure
                reach.ran(code)
            return
        reach.mention([*code.co_names, code.co_name])
        reach.ran(code)
        if code.co_name == "<module>" and not reach.holds(namespace) and _is_anonymous(namespace):
            self._scratch[id(namespace)] = namespace
        if role == "model" and id(namespace) not in self._scratch:
            names = {name for name in code.co_names if name in namespace or hasattr(builtins, name)}
            # An attribute may have the name of a variable that changes all the time. Telling them apart is slow.
            is_steady = all(isinstance(namespace.get(name, type), ModuleType | FunctionType | type) for name in names)
            is_library = is_installed(code.co_filename)
            reach.add_globals(namespace, names if is_steady and is_library else bytecode.globals_of(code))
            for name in () if is_library else bytecode.imports_of(code, module):
                reach.add(sys.modules.get(name), name)

    def _open(self, frame: FrameType) -> None:
        """A module's own methods look only in its tables, which are followed whole."""
        if frame.f_globals is _MODULE_GLOBALS:
            return
        code, values = frame.f_code, list(frame.f_locals.values())
        self.reach.mention(each for each in (*values, *code.co_consts) if type(each) is str)
        values += map(frame.f_globals.get, code.co_names)
        for value in values:
            self.reach.open(value, code.co_names)
        if not is_installed(code.co_filename) and self._role_of(frame) == "model":
            self.reach.open_around(values, code.co_names)

    def _builtin(self, frame: FrameType, function: Any) -> None:
        owner, is_models = getattr(function, "__self__", None), self._role_of(frame) == "model"
        check_builtin(frame, function, is_models=is_models)
        self.reach.used.add(id(owner))
        if owner is builtins and function in _BY_NAME:
            constant = bytecode.constant_name(frame.f_code, frame.f_lasti)
            self.reach.mention([constant]) if constant else self._open(frame)
        elif not is_models:
            return
        elif function in (id, hash) and self._copies.copies and self._is_users(frame):
            raise EscapedError(None)
        elif function is globals:
            self.reach.add_globals(frame.f_globals, list(frame.f_globals))
        elif function.__name__ in ("next", "__next__", "send"):
            at_hand = set(map(id, frame.f_locals.values()))
            for key, path in self.reach.iterators.items():
                if key in at_hand or bytecode.mentions(frame.f_code, path.rpartition(".")[2]):
                    raise refusal(f"advances the iterator {path}", frame)


def is_observed() -> bool:
    return isinstance(getattr(sys.getprofile(), "__self__", None), Observer)


class unobserved:
    """For the machinery of tracing, which would run several times slower under the hook."""

    def __enter__(self) -> None:
        self._hook = is_observed() and sys.getprofile()
        if self._hook:
            sys.setprofile(None)

    def __exit__(self, *_: object) -> None:
        if self._hook:
            sys.setprofile(self._hook)

"""What has been compiled from a model, for each state of its Python that has been met."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from tilewright.api.specializations import Specializations
from tilewright.errors import CallError, warn
from tilewright.frontends.imported import Imported
from tilewright.frontends.torch.one_thread import TRACING
from tilewright.frontends.torch.python.guards import Guards
from tilewright.runtime.weights import Freezer

T = TypeVar("T")
_MANY_TRACES = 8


class Traces(Specializations[T]):
    """Each is kept with the guards on the state that it was traced in."""

    def __init__(self, most: int, *, freeze: bool) -> None:
        """With ``freeze``, all are of one state and one copy of the weights, until `refresh`."""
        super().__init__(most)
        self.freezer, self._changes = Freezer() if freeze else None, 0

    @property
    def latest(self) -> T:
        return self.kept[0][1]

    def _find_again(self, serves: Callable[[tuple[Guards, T]], bool]) -> tuple[Guards, T] | None:
        with TRACING:  # what looked like a change may have been another thread's trace
            return self.find(serves)

    def _change(self) -> str | None:
        """Since the latest was traced."""
        with TRACING:
            change = self.kept[0][0].change() if self.kept else None
        if change is not None and self.freezer:
            raise CallError(
                f"this call needs a new trace, and {change} has changed since it was frozen; call refresh()"
            )
        return change

    def frozen(self, imported: Imported) -> Imported:
        """With ``freeze``, it gets the shared copies of its weights."""
        if self.freezer is None:
            return imported
        return replace(imported, weights=self.freezer(imported.weights, imported.signature.written_weights))

    def refresh(self, make: Callable[[], tuple[Guards, T]]) -> None:
        if (freezer := self.freezer) is None:
            self.current(make)
            return
        with self._turn:
            with TRACING:
                is_same = all(guards.change() is None for guards, _ in self.kept)
            if is_same:
                freezer.refresh()
                return
            self.freezer = Freezer()
            try:
                self.kept = [make()]
            except BaseException:
                self.freezer = freezer
                raise

    def current(self, make: Callable[[], tuple[Guards, T]], serves: Callable[[T], bool] = lambda _: True) -> T:
        """One that stands for the model as it is now. If there is none, ``make`` traces the model again."""

        def trace() -> tuple[Guards, T]:
            change, made = self._change(), make()
            self._changes += change is not None
            if change is not None and self._changes == _MANY_TRACES:
                advice = "keep a number that changes in a tensor, or give freeze=True if it does not matter"
                warn(f"the model is traced again and again, now since {change} has changed; {advice}")
            return made

        return self.find_or_make(lambda x: (bool(self.freezer) or x[0].change() is None) and serves(x[1]), trace)

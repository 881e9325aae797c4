"""The artifact of a target whose kernels have schedules. Its code is from the cache, or else from the compiler."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

from tilewright.runtime import cache
from tilewright.runtime.places import folder_restorer, without_folders
from tilewright.runtime.saved import Saved
from tilewright.targets.interface import Artifact
from tilewright.targets.schedules import Schedules

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

_Image = TypeVar("_Image", bound=Any)


@dataclass
class ScheduledArtifact(Artifact, Generic[_Image]):
    """`dataclasses.replace` gives another, whose code is made when it is first needed."""

    ttir: str
    options: Any
    schedules: Schedules
    image_type: ClassVar[Any]

    arguments = property(lambda self: self.image.arguments)
    results = property(lambda self: self.image.results)

    @property
    @abstractmethod
    def identity(self) -> str:
        """All that decides its code, beside the TTIR and the schedules."""

    @property
    @abstractmethod
    def recipe(self) -> Any:
        """It has ``compile`` and ``text``, and importing it imports the compiler."""

    def module(self) -> "ModuleOp":
        from tilewright.ir.text import parse_ttir

        return parse_ttir(self.ttir)

    @cached_property
    def image(self) -> _Image:
        return self.fetch_or_compile(self.module)

    def cache_key(self, tuned: Mapping[str, str]) -> str:
        """It has the TTIR as a saved file does, so that loading one finds this code."""
        given = self.schedules.given and self.schedules.given[0]
        return f"{self.identity}\n{given, sorted(tuned.items())}\n{self._portable_ttir}"

    @cached_property
    def _portable_ttir(self) -> str:
        return without_folders(self.ttir)

    def fetch_or_compile(self, module: Callable[[], "ModuleOp"]) -> _Image:
        tuned, key = self.schedules.tuned, self.cache_key

        def fetch(tuned: Mapping[str, str]) -> Any:
            return self.image_type.from_bytes(data) if (data := cache.PROGRAMS.fetch(key(tuned))) else None

        def used(image: _Image) -> Mapping[str, str]:
            """Tuning one model must not cost all the others their place in the cache."""
            return {} if tuned.keys().isdisjoint(image.fingerprints) else tuned

        image: _Image | None = fetch({})
        if image is None or used(image):
            image = fetch(tuned) if tuned else None
        if image is not None:
            return image.with_places(folder_restorer(self.ttir))  # type: ignore[no-any-return]
        made: _Image = self.recipe.compile(module())
        cache.PROGRAMS.store({key(used(made)): made.with_places(without_folders).to_bytes()})
        return made

    def with_scheduled(self, module: "ModuleOp") -> Self:
        """With the code of a module at the stage ``schedule``, which other passes may have made of its TTIR."""
        other = replace(self)
        other.image = self.recipe.compile(module, "schedule", (self.arguments, self.results))
        return other

    def text(self, stage: str) -> str:
        return str(self.recipe.text(self.module(), stage))

    def sizes(self, source: Saved) -> tuple[dict[str, Any], str]:
        """Its memory, as a part of its `summary`."""
        weights, arena = sum(weight.spec.bytes for weight in source.weights), self.image.main.arena_bytes
        words = f"{weights / 2**20:,.1f} MiB of weights, an arena of {arena / 2**20:,.1f} MiB"
        return {"weight_bytes": weights, "arena_bytes": arena}, words

    def options_to_save(self) -> dict[str, Any]:
        return super().options_to_save() | ({"schedule": self.schedules.users_text()} if self.schedules.given else {})

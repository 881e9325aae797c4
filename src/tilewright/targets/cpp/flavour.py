"""What differs between the two kinds of C++."""

from typing import NamedTuple

from tilewright.targets.cpp.names import template

_RAJA_POLICIES = {"auto": "omp_parallel_for_exec", "runtime": "omp_parallel_for_runtime_exec"}


class Flavour(NamedTuple):
    #: That of the target, which starts the name of each of its templates.
    name: str
    #: As in OpenMP's clause.
    schedule: str

    def text(self, part: str, **values: str) -> str:
        kind, _, chunk = self.schedule.partition(",")
        policy = _RAJA_POLICIES.get(kind, f"omp_parallel_for_{kind}_exec<{chunk}>")
        clause = self.schedule.replace(",", ", ")
        return template(f"{self.name}.{part}txt").substitute(values, policy=policy, schedule=clause)

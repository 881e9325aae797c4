"""``tilewright bench --profile``: the time of each kernel, against the machine's roofline."""

from collections.abc import Sequence
from typing import Any

from tilewright.cli.terminal import show_table
from tilewright.targets.timing import Roofline
from tilewright.tune.profile import KernelTime

_SMALLEST_SHARE = 0.002  # the table adds up the kernels that take less


def profile_report(times: Sequence[KernelTime], roof: Roofline, *, complete: bool) -> dict[str, Any]:
    total = sum(each.seconds for each in times)
    kernels = [
        {
            "name": each.kernel.name,
            "fingerprint": each.kernel.fingerprint,
            "extents": each.kernel.extents,
            "modules": each.modules,
            "calls": each.calls,
            "ms": each.seconds * 1e3,
            "share": each.seconds / total,
            "gflops": each.flops_per_second / 1e9,
            "gbytes_per_second": each.bytes_per_second / 1e9,
            "share_of_roofline": roof.share(each.flops_per_second, each.bytes_per_second),
            "busy": each.busy,
        }
        for each in times
    ]
    limits = {"gflops": roof.flops / 1e9, "gbytes_per_second": roof.memory / 1e9}
    return {"roofline": limits, "complete": complete, "kernels": kernels}


def short_list(modules: Sequence[str]) -> str:
    return "".join(modules[:1]) + (f" and {len(modules) - 1} more" if len(modules) > 1 else "")


def show_profile(report: dict[str, Any]) -> None:
    shown = [each for each in report["kernels"] if each["share"] >= _SMALLEST_SHARE]
    rows = [
        [
            *(each["name"], short_list(each["modules"]), each["extents"], str(each["calls"])),
            *(f"{each['ms']:.3f}", f"{each['share']:.1%}", f"{each['gflops']:.1f}" if each["gflops"] else ""),
            *(f"{each['gbytes_per_second']:.1f}", f"{each['share_of_roofline']:.0%}", f"{each['busy']:.0%}"),
        ]
        for each in shown
    ]
    if rest := report["kernels"][len(shown) :]:
        calls, ms, share = (sum(each[key] for each in rest) for key in ("calls", "ms", "share"))
        rows.append([f"{len(rest)} more", "", "", str(calls), f"{ms:.3f}", f"{share:.1%}"])
    headings = ["kernel", "module", "extents", "calls", "ms", "share", "GFLOP/s", "GB/s", "of roof", "busy"]
    show_table(headings, rows, left=3)
    print("roofline: {:.0f} GFLOP/s, and {:.1f} GB/s from memory".format(*report["roofline"].values()))
    if not report["complete"]:
        print("the program calls kernels too often to log them all, so this covers only the start of a call")

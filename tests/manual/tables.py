"""Writes the tables of options, passes and instructions in docs/ from the declarations themselves."""

from pathlib import Path

from tilewright.options import Options
from tilewright.targets import options_from, target_for
from tilewright.targets.amdgpu.isa import INTERNAL, ROWS

DOCS = Path(__file__).parents[2] / "docs"
MARK = "<!-- What follows is written by `python tests/manual/tables.py`. -->\n"


def _table(*rows):
    return [f"| {' | '.join(row)} |" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:])]


def options():
    common = Options.declarations()
    for title, kind in (
        ("Every target", Options),
        ("The CPU", target_for("cpu").options),
        ("NVIDIA GPUs", target_for("cuda").options),
        ("Vulkan", target_for("vulkan").options),
        ("AMD GPUs", target_for("amdgpu").options),
        ("Cards", target_for("n150").options),
    ):
        own = {name: each for name, each in kind.declarations().items() if kind is Options or common.get(name) != each}
        rows = [
            [
                f"`{name}`",
                each.group.value,
                each.kind.values,
                "" if each.default is None else f"`{each.default}`",
                each.meaning,
            ]
            for name, each in own.items()
            if name != "target"
        ]
        yield from (f"## {title}", "", *_table(["Option", "Group", "Values", "Default", "Meaning"], *rows), "")


def passes():
    for title, name in ("The CPU", "cpu"), ("GPUs", "cuda"), ("Cards", "n150"):
        target, given = target_for(name), options_from({"target": name})
        stages = {each.name: f"`{stage.name}`" for stage in target.pipeline(given) for each in stage.passes}
        listed = {each.name: each for each in sorted(target.passes(given), key=lambda each: each.enabled)}
        rows = [
            [
                f"`{each.name}`",
                stages.get(each.name, ""),
                each.takes.name,
                each.summary() + " Off by default." * (not each.enabled),
            ]
            for each in target.passes(given)
            if listed[each.name].enabled == each.enabled
        ]
        yield from (f"## {title}", "", *_table(["Pass", "Stage", "Takes", "What it does"], *rows), "")


def instructions():
    groups = {}
    for row in (each for each in ROWS.values() if each.name not in INTERNAL):
        groups.setdefault(
            row.unit.name.capitalize().replace("_", " ") + f", on {row.only}" * bool(row.only), []
        ).append(f"`{row.name}`")
    yield from (*_table(["Unit", "Instructions"], *([unit, " ".join(sorted(x))] for unit, x in groups.items())), "")


def current_pages():
    pages = {DOCS / "options.md": options(), DOCS / "passes.md": passes(), DOCS / "amdgpu-kernels.md": instructions()}
    return {path: "\n".join([path.read_text().partition(MARK)[0] + MARK, *lines]) for path, lines in pages.items()}


if __name__ == "__main__":
    for path, text in current_pages().items():
        path.write_text(text)

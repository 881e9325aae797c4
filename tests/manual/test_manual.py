"""The manual's examples run as they are written, and its links lead somewhere."""

import shutil
import sys

import huggingface_hub.constants
import pytest
import torch
from manual import stand_ins
from manual.pages import PAGES, ROOT, broken_links, examples, links
from manual.reader import first_failure


def each_of(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.stem)


def names_a_model(page):
    return any(name in block.text for block in examples(page) for name in stand_ins.STAND_INS)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield tmp_path
    torch.compiler.reset()


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    torch.manual_seed(0)
    stand_ins.save_all(folder := tmp_path_factory.mktemp("models"))
    return folder


@pytest.fixture
def no_hub(folder, tiny_models, monkeypatch):
    """A model that has no stand-in fails, and is not fetched."""
    shutil.copytree(tiny_models, folder, dirs_exist_ok=True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@each_of([page for page in PAGES if examples(page)])
def test_the_examples_run(page, no_hub):
    failure = first_failure(page)
    assert not failure, failure


@pytest.mark.sample()
@each_of([page for page in PAGES if names_a_model(page)])
def test_the_examples_run_with_the_hubs_models(page, folder):
    failure = first_failure(page)
    assert not failure, failure


@each_of(PAGES)
def test_the_links_resolve(page):
    assert broken_links(page) == []


def test_the_readme_links_to_every_page():
    assert set(PAGES[1:]) - {ROOT / link.partition("#")[0] for link in links(PAGES[0])} == set()


@pytest.mark.parametrize(
    ("block", "words"),
    [
        ("```python\nprint(x)\n```", "NameError"),
        ("   ```py\n   import absent\n   ```", "ModuleNotFoundError"),
        ("```sh\ntilewright run absent.mlir\n```", "there is no file"),
        ("```sh\ntilewright kernel absent.py  # exits with 1\n```", "there is no file"),
        ("```sh\ntilewright --version  # exits with 1\n```", "exited with 0"),
        ("```sh\ntilewright run --absent | tilewright --version\n```", "exited with 2"),
        ("```sh\nmake absent\n```", "mark the block"),
        ("```console\n$ tilewright --version\nsomething else\n```", "printed"),
    ],
)
def test_a_broken_example_fails_unless_it_is_marked(block, words, folder):
    (page := folder / "page.md").write_text(f"# Page\n\n{block}\n")
    failure = first_failure(page)
    assert failure.startswith("page.md:4:") and words in failure
    page.write_text(f"<!-- not run: it is broken -->\n{block}\n")
    assert first_failure(page) is None


def test_a_broken_link_is_found(tmp_path):
    good, bad = ["page.md", "#a-b", "page.md#a-b-1"], ["other.md", "#a-b-2", "page.md#comment"]
    text = "# A `b()`\n## A b\n```sh\n# comment\n```\n" + " ".join(f"[two\nlines]({each})" for each in good + bad)
    (page := tmp_path / "page.md").write_text(text)
    assert broken_links(page) == bad

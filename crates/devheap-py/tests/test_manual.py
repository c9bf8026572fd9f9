"""Every block of the README and `docs` is tested, and every link leads somewhere.

The crate `devheap-manual` runs the Rust blocks, and `pytorch/test_examples.py` those that need PyTorch.
"""

import re
from urllib.parse import urlsplit

import manual
import pytest
from manual import BLOCKS, PAGES, ROOT

RUN = ("devheap ", "python -m devheap ", "python3 xtask/judge/")
# This builds the command and runs it. Here the Python package has built it already.
FROM_SOURCE = "cargo run --release -- "
# These install devheap or run its tests, so a test cannot run them.
NOT_RUN = (
    "cargo xtask ",
    "cargo install ",
    "cargo add ",
    "pip install ",
)
TESTED_FOLDERS = {"examples", "tests", "compat"}


def kind(block):
    """Which test covers it, if any."""
    if block.argument_of("excerpt of"):
        return "excerpt"
    if block.argument_of("input of"):
        return "input"
    if block.language == "sh":
        known = (*RUN, FROM_SOURCE, *NOT_RUN)
        return "sh" if all(it.startswith(known) for it in block.commands()) else None
    return block.language if block.language in ("rust", "python", "text") else None


def each(wanted):
    found = [it for it in BLOCKS if kind(it) == wanted and not it.needs_torch]
    assert found, f"the manual has no {wanted} block"
    return pytest.mark.parametrize("block", found, ids=str)


@pytest.fixture
def reader(sandbox):
    return manual.Reader(sandbox.folder, sandbox.env)


def test_no_block_is_left_untested():
    assert [str(block) for block in BLOCKS if kind(block) is None] == []


@each("python")
def test_a_program_runs(block, reader):
    reader.python(block.code)


@each("sh")
def test_commands_succeed(block, reader):
    for command in block.commands():
        if not command.startswith(NOT_RUN):
            reader.shell(command.replace(FROM_SOURCE, "devheap "))


@each("input")
def test_a_file_is_accepted(block, reader):
    reader.shell(block.argument_of("input of"), block.code)


@each("excerpt")
def test_an_excerpt_is_in_its_file(block):
    def statements(code):
        lines = (re.sub(r"//.*", "", line).strip() for line in code.splitlines())
        return [line for line in lines if line]

    path = block.argument_of("excerpt of")
    assert TESTED_FOLDERS & set(path.split("/"))
    rest = iter(statements((ROOT / path).read_text()))
    for line in statements(block.code):
        assert line in rest, f"{path} lacks this line, or has it earlier: {line}"


@pytest.mark.parametrize("page", PAGES, ids=lambda it: str(it.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    def leads_somewhere(link):
        target = page.parent / (link.path or page.name)
        return target.exists() and (
            not link.fragment or link.fragment in manual.anchors(target)
        )

    links = [it for it in map(urlsplit, manual.links(page)) if not it.scheme]
    assert [it.geturl() for it in links if not leads_somewhere(it)] == []

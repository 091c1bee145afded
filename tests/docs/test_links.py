"""What the manual points to exists, and so does each page that the source points to."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).absolute().parents[2]
FOLDERS = [
    *("bench", "cmake", "common", "docs", "examples", "gpu_kit", "launcher", "proto", "python"),
    *("scheduler", "scripts", "server", "tests", "worker"),
]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.md")]
SOURCE_PATH = rf"(?:{'|'.join(FOLDERS)})/[\w./-]*"
ONLY_IN_A_BUNDLE = {"bench/gpu.py"}

each_page = pytest.mark.parametrize(
    "page", sorted(PAGES), ids=lambda page: str(page.relative_to(ROOT))
)


def prose(page: Path) -> str:
    return re.sub(r"(?ms)^ *```.*?^ *```$", "", page.read_text(encoding="utf-8"))


def anchors(page: Path) -> set[str]:
    """As GitHub makes them from headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def resolves(link: str, folder: Path, page: Path) -> bool:
    name, _, anchor = link.partition("#")
    target = folder / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


@each_page
def test_links_and_their_anchors_resolve(page: Path) -> None:
    links = re.findall(r"\]\((?!https://)([^)]+)\)", prose(page))
    assert [link for link in links if not resolves(link, page.parent, page)] == []


@each_page
def test_source_paths_exist(page: Path) -> None:
    paths = set(re.findall(rf'(?<=[`" ]){SOURCE_PATH}', page.read_text(encoding="utf-8")))
    missing = [path for path in paths - ONLY_IN_A_BUNDLE if not (ROOT / path.rstrip(".")).exists()]
    assert missing == []


@each_page
def test_a_name_is_in_the_file_that_is_given_for_it(page: Path) -> None:
    """This covers each "`name` in `path`"."""
    pairs = re.findall(rf"`([\w:.-]+)`\s+in\s+`({SOURCE_PATH}\.\w+)`", prose(page))
    missing = [
        (name, path)
        for name, path in pairs
        if not re.search(rf"{re.escape(name)}\b", (ROOT / path).read_text(encoding="utf-8"))
    ]
    assert missing == []


def test_pages_that_the_source_names_exist() -> None:
    files = [*ROOT.iterdir(), *(path for name in FOLDERS for path in (ROOT / name).rglob("*"))]
    mentions = [
        (path, link)
        for path in files
        if path.is_file() and "__pycache__" not in path.parts
        for link in re.findall(r"\bdocs/[\w/-]+\.md(?:#[\w-]+)?", path.read_text("utf-8", "ignore"))
    ]
    assert mentions
    assert [(str(path), link) for path, link in mentions if not resolves(link, ROOT, path)] == []

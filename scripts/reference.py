"""Writes the generated pages of the manual: every command's --help, and the Python API.

Usage, after ./run build: reference.py [FOLDER OF THE PROGRAMS]
"""

import ast
import copy
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).absolute().parents[1]
DAEMONS = ["paceline-worker", "paceline-server", "paceline-scheduler"]
MODULES = ["paceline.torch", "paceline.kvstore", "paceline"]
WIDTH = 100


def page(title: str, source: str, blocks: Iterator[str]) -> str:
    note = f"`scripts/reference.py` generates this page from {source}."
    return "\n\n".join([f"# {title}", note, *filter(None, blocks)]) + "\n"


def fenced(language: str, text: str) -> str:
    lines = (line.rstrip() for line in text.strip().splitlines())
    return "\n".join([f"```{language}", *lines, "```"]).replace("\n\n\n", "\n\n")


def help_of(program: Path, *words: str) -> str:
    command = [str(program), *words, "--help"]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def commands(programs: Path) -> Iterator[str]:
    launcher = programs / "paceline"
    helps = {"paceline": help_of(launcher)}
    for name in re.findall(r"^  ([a-z]+(?: [a-z]+)?)  ", helps["paceline"], re.MULTILINE):
        helps[f"paceline {name}"] = help_of(launcher, *name.split())
    helps |= {name: help_of(programs / name) for name in DAEMONS}
    helps["./run"] = help_of(ROOT / "run")
    for name, text in helps.items():
        yield f"## {name}"
        yield fenced("text", text)


def source_of(module: str) -> str:
    """The package is read and not imported, so that neither a build nor PyTorch is needed."""
    stem = ROOT / "python" / module.replace(".", "/")
    paths = [stem / "__init__.py", stem.with_suffix(".py"), stem.with_suffix(".pyi")]
    for path in filter(Path.exists, paths):
        return path.read_text(encoding="utf-8")
    raise LookupError(f"{module} is not of this package")


def name_of(node: ast.stmt) -> str:
    if isinstance(node, ast.Assign):
        return ast.unparse(node.targets[0])
    if isinstance(node, ast.AnnAssign):
        return ast.unparse(node.target)
    return node.name if isinstance(node, ast.ClassDef | ast.FunctionDef) else ""


def definition(module: str, name: str) -> tuple[str, ast.stmt]:
    """Follows imports to the module that defines `name`."""
    tree = ast.parse(source_of(module))
    for node in tree.body:
        if name_of(node) == name:
            return module, node
    for found in ast.walk(tree):
        if isinstance(found, ast.ImportFrom) and name in (alias.name for alias in found.names):
            return definition(str(found.module), name)
    raise LookupError(f"{module} has no {name}")


def with_comments(module: str, node: ast.stmt) -> str:
    lines = source_of(module).splitlines()
    first = node.lineno - 1
    while lines[first - 1].lstrip().startswith("#"):
        first -= 1
    return "\n".join(line.strip() for line in lines[first : node.end_lineno])


def signature(name: str, function: ast.FunctionDef) -> str:
    returns = ast.unparse(function.returns) if function.returns else "None"
    if "property" in map(ast.unparse, function.decorator_list):
        return f"{name}: {returns}"
    arguments = copy.copy(function.args)
    arguments.args = [each for each in arguments.args if each.arg != "self"]
    listed = ast.unparse(arguments).replace("=", " = ").replace("'", '"')
    if len(name + listed + returns) > WIDTH:
        listed = "\n    " + re.sub(r", (?=\*|\w+: )", ",\n    ", listed) + ",\n"
    return f"{name}({listed})" + ("" if returns == "None" else f" -> {returns}")


def methods(module: str, node: ast.ClassDef) -> Iterator[ast.FunctionDef]:
    """Those with a docstring, also of the package's own base classes."""
    for each in node.body:
        if isinstance(each, ast.FunctionDef) and ast.get_docstring(each):
            yield each
    for base in node.bases:
        try:
            home, found = definition(module, ast.unparse(base))
        except LookupError:
            continue
        if isinstance(found, ast.ClassDef):
            yield from methods(home, found)


def describe_class(module: str, node: ast.ClassDef) -> Iterator[str]:
    yield ast.get_docstring(node) or ""
    fields = [each for each in node.body if isinstance(each, ast.AnnAssign)]
    if fields:
        yield fenced("python", "\n".join(with_comments(module, field) for field in fields))
    for method in methods(module, node):
        if method.name == "__init__":
            yield fenced("python", signature(node.name, method))
        elif not method.name.startswith("_"):
            yield f"#### {node.name}.{method.name}"
            yield fenced("python", signature(method.name, method))
        else:
            continue
        yield ast.get_docstring(method) or ""


def describe_module(public: str, seen: set[str]) -> Iterator[str]:
    yield f"## {public}"
    yield ast.get_docstring(ast.parse(source_of(public))) or ""
    _, exports = definition(public, "__all__")
    assert isinstance(exports, ast.Assign)
    names = [name for name in ast.literal_eval(exports.value) if f"{public}.{name}" not in MODULES]
    found = [definition(public, name) for name in names if name not in seen]
    seen.update(names)
    found.sort(key=lambda each: not isinstance(each[1], ast.FunctionDef))
    for module, node in found:
        yield f"### {name_of(node)}"
        if isinstance(node, ast.ClassDef):
            yield from describe_class(module, node)
        elif isinstance(node, ast.FunctionDef):
            yield fenced("python", signature(node.name, node))
            yield ast.get_docstring(node) or ""
        else:
            yield fenced("python", with_comments(module, node))


def python_api() -> Iterator[str]:
    # A name that several modules export is described in the last of them.
    seen: set[str] = set()
    for blocks in reversed([list(describe_module(name, seen)) for name in reversed(MODULES)]):
        yield from blocks


def pages(programs: Path) -> dict[Path, str]:
    folder = ROOT / "docs/reference"
    return {
        folder / "commands.md": page("Commands", "each command's `--help`", commands(programs)),
        folder / "python.md": page("The Python API", "the package's docstrings", python_api()),
    }


if __name__ == "__main__":
    for path, text in pages(Path(sys.argv[1]) if sys.argv[1:] else ROOT / "build/bin").items():
        path.write_text(text, encoding="utf-8")

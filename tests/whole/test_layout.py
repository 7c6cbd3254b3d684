"""Holds docs/architecture.md to the code, and the code to the rules on that page."""

import ast
import builtins
import re
from collections import defaultdict
from dataclasses import fields
from graphlib import TopologicalSorter

import pytest

from edge_runtime.results import Stats
from edge_runtime.schemes import SCHEMES
from parts.running import ROOT

PAGE = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
PACKAGES = sorted(path.parent.name for path in ROOT.glob("*/__init__.py"))
EDGE = ROOT / "edge_runtime"
SOURCES = [path for package in PACKAGES for path in (ROOT / package).rglob("*.py")]


def sources(*patterns, but=()):
    found = [list(ROOT.glob(pattern)) for pattern in patterns]
    assert all(found), patterns
    return [path for paths in found for path in paths if path not in but]


def nodes(paths, *kinds):
    """Each node of those kinds, with its file and line."""
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, kinds):
                yield f"{path.relative_to(ROOT)}:{node.lineno}", node


def imports(paths):
    """Where each dotted name is imported, so `from a import b` gives "a.b"."""
    for place, node in nodes(paths, ast.Import, ast.ImportFrom):
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        yield from ((place, prefix + alias.name) for alias in node.names)


def importers(paths, modules):
    prefixes = tuple(f"{module}." for module in modules)
    return [(place, name) for place, name in imports(paths) if f"{name}.".startswith(prefixes)]


def names_in(text):
    """The words of the diagrams, and whatever stands between backticks."""
    pieces = text.split("```")
    return [word for block in pieces[1::2] for word in block.split()] + re.findall(r"`([^`]+)`", "".join(pieces[::2]))


def paths_named(page):
    """A path starts at the root, or else at the folder that its section's heading names."""
    for section in page.split("\n## "):
        folder = ROOT.joinpath(*names_in(section.partition("\n")[0]))
        for name in names_in(section):
            if re.fullmatch(r"[\w./]*(\.py|/[\w.]*)", name):
                yield ROOT / name if (ROOT / name).exists() else folder / name


@pytest.mark.parametrize("name", ["architecture", "extending"])
def test_every_class_that_a_page_names_exists(name):
    page = (ROOT / f"docs/{name}.md").read_text(encoding="utf-8")
    named = set(re.findall(r"`([A-Z][a-z]\w*)[`.]", page))
    defined = {node.name for _, node in nodes(sources(*(f"{each}/**/*.py" for each in PACKAGES)), ast.ClassDef)}
    assert named
    assert named - defined - set(dir(builtins)) == set()


def test_every_file_that_the_page_names_exists():
    assert [path for path in paths_named(PAGE) if not (path.is_file() or any(path.glob("*.py")))] == []


@pytest.mark.parametrize("folder", ["edge_runtime", "cloud_verifier/engine"])
def test_the_page_names_every_module(folder):
    modules = {path for path in sources(f"{folder}/*.py") if not path.name.startswith("__")}
    modules |= {path.parent for path in sources(f"{folder}/*/__init__.py")}
    assert modules - set(paths_named(PAGE)) == set()


@pytest.mark.parametrize("package", PACKAGES)
def test_a_package_imports_only_what_the_page_allows(package):
    (allowed,) = re.findall(rf"^\| `{package}` \|.*\|(.*)\|$", PAGE, re.MULTILINE)
    assert importers(sources(f"{package}/**/*.py"), set(PACKAGES) - {package, *names_in(allowed)}) == []


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def test_no_two_modules_or_folders_import_each_other():
    """Not even by way of others, inside a function, or only for types. An `__init__.py` counts as a module."""
    modules = {module_name(path): path for path in SOURCES}
    graph = defaultdict(set)
    for module, path in modules.items():
        for _, name in imports([path]):
            if (imported := name if name in modules else name.rpartition(".")[0]) in modules and imported != module:
                graph[module].add(imported)
                # Within the folder that holds both, which of its entries imports which.
                for mine, theirs in zip(lineage(module), lineage(imported), strict=False):
                    if mine != theirs:
                        graph[f"{mine}/"].add(f"{theirs}/")
                        break
    assert len(graph) > 200
    TopologicalSorter(graph).prepare()  # It raises with the cycle.


def lineage(module):
    parts = module.split(".")
    return [".".join(parts[: count + 1]) for count in range(len(parts))]


def test_no_name_means_two_types():
    """Classes, private ones too, and aliases. A type variable has a name of one letter."""
    places = defaultdict(list)
    for path in SOURCES:
        for node in ast.parse(path.read_text(encoding="utf-8")).body:
            if isinstance(node, ast.ClassDef | ast.Assign):
                name = (node.name if isinstance(node, ast.ClassDef) else ast.unparse(node.targets[0])).lstrip("_")
                if re.fullmatch(r"[A-Z]\w*[a-z]\w*", name):
                    places[name].append(str(path.relative_to(ROOT)))
    assert len(places) > 200
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}


def test_the_code_that_merges_hints_names_no_source():
    paths = sources("cloud_verifier/engine/hints/*.py", "cloud_verifier/engine/selection.py")
    assert importers(paths, ["cloud_verifier.engine.hints.sources"]) == []


def test_the_glossary_is_short():
    assert 10 < len(re.findall(r"^\| \*\*", (ROOT / "docs/glossary.md").read_text(encoding="utf-8"), re.M)) <= 20


def test_the_maths_and_the_state_machines_have_no_sockets_threads_or_clock():
    pure = [
        "sqs_core/*.py",
        "sqs_core/method/*.py",
        "sqs_core/drafting/*.py",
        "sqs_core/wire/*.py",
        "cloud_verifier/engine/**/*.py",
    ]
    pure += ["edge_runtime/session.py", "edge_runtime/drafting/**/*.py"]
    banned = ["asyncio", "aiohttp", "socket", "threading", "concurrent", "time", "datetime", "random", "torch"]
    banned += ["edge_runtime.transport", "edge_runtime.draft", "cloud_verifier.serving"]
    assert importers(sources(*pure), banned) == []


def test_only_the_table_of_schemes_compares_their_names():
    """Three names also stand for a provider, an origin or a fallback, so they count only beside the word scheme."""
    found = []
    for place, node in nodes(sources("edge_runtime/**/*.py", but=[EDGE / "schemes.py"]), ast.Compare, ast.Match):
        parts = [node] if isinstance(node, ast.Compare) else [node.subject, *(case.pattern for case in node.cases)]
        text = " ".join(map(ast.unparse, parts))
        names = set(re.findall(r"'([\w-]+)'", text)) & SCHEMES.keys()
        if names - {"auto", "cloud", "local"} or (names and re.search(r"scheme(?!\.(drafter|mode))", text)):
            found.append(place)
    assert found == []


def test_the_transport_knows_nothing_of_schemes():
    paths = sources("edge_runtime/transport/*.py")
    assert importers(paths, ["edge_runtime.schemes"]) == []
    assert [place for place, node in nodes(paths, ast.Attribute) if ast.unparse(node).endswith("options.scheme")] == []


def test_only_the_session_writes_stats():
    written = re.compile(rf"stats\.({'|'.join(each.name for each in fields(Stats))})\b")
    writers = set()
    for place, node in nodes(sources("edge_runtime/**/*.py"), ast.Attribute, ast.Subscript, ast.Call):
        if isinstance(node, ast.Call):
            writes = re.match(r"(\w+\.)?Stats\((?!\))|(replace|setattr)\([\w.]*stats,", ast.unparse(node))
        else:
            writes = isinstance(node.ctx, ast.Store) and written.search(ast.unparse(node))
        if writes:
            writers.add(ROOT / place.partition(":")[0])
    assert writers == {EDGE / "session.py"}


def test_the_benchmarks_use_nothing_private():
    paths = sources("sqs_bench/**/*.py")
    private = re.compile(r"\._(?!_|replace$|asdict$|fields$)\w+$")  # Those three are a named tuple's public names.
    used = [(place, ast.unparse(node)) for place, node in nodes(paths, ast.Attribute)]
    used = [(place, name) for place, name in used if not re.fullmatch(r"(self|cls)\.\w+", name)]
    assert [(place, name) for place, name in [*used, *imports(paths)] if private.search(name)] == []


def test_links_in_the_docs_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                assert anchor in {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}, anchor

"""The layout, and the names that are promised."""

import ast
import collections
import graphlib
import inspect
import re
import sys

import pytest

import smoothjax as sj
from tests.helpers import ROOT, finish, python

LAYERS = [
    {"__init__", "__main__"},
    {"_cli", "_explore"},
    {"_auditor"},
    {"plot", "models", "datasets"},
    {"_autotrain", "_checkpoints", "_hub"},
    {"_reports"},
    {"_logs", "_training"},
    {"_estimates", "_quantization"},
    {"_runs"},
    {"_cascades"},
    {"_certification"},
    {"_functions", "_networks", "_torch"},
    {"_planning"},
    {"_voters"},
    {"_sampling"},
    {"_guards", "_pooling"},
    {"_backend"},
    {"_passes"},
    {"_program"},
    {"_data"},
    {"_devices"},
    {"_noise"},
    {"_bounds"},
    {"_files", "_derivatives", "_display", "_pytree"},
    {"_validation", "_version"},
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}


def parsed(folder):
    """The syntax tree of each module in the folder, by its dotted name."""
    paths = sorted((ROOT / folder).rglob("*.py"))
    names = (".".join(path.relative_to(ROOT).with_suffix("").parts) for path in paths)
    return {name: ast.parse(path.read_text()) for name, path in zip(names, paths, strict=True)}


def imported(tree):
    """All that a module imports, also inside functions and under `TYPE_CHECKING`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


SOURCE = parsed("smoothjax")


def test_imports_point_down():
    for name, tree in SOURCE.items():
        own = name.split(".")[1]
        for package, *rest in (module.split(".") for module in imported(tree)):
            assert "_src" not in rest and package != "scipy", name
            if package == "smoothjax":
                assert rest[0] == own or DEPTH[rest[0]] > DEPTH[own], (name, rest)


def test_no_files_import_each_other():
    def module_of(name):
        parent = name.rpartition(".")[0]
        choices = name, f"{name}.__init__", parent, f"{parent}.__init__"
        return next((choice for choice in choices if choice in SOURCE), None)

    graph = {name: set(map(module_of, imported(tree))) for name, tree in SOURCE.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())  # It raises at a cycle.
    assert order.index("smoothjax._sampling.engine") < order.index("smoothjax._sampling.driver")


def test_no_name_means_two_things():
    """Commands and plots are named after what they show, and rules for axes after primitives."""
    inner = {name: tree for name, tree in SOURCE.items() if not re.search("_cli|plot|axes", name)}
    files = [name.rpartition(".")[2] for name in inner]
    definitions = ast.FunctionDef, ast.ClassDef
    names = [
        n for t in inner.values() for n in {x.name for x in t.body if isinstance(x, definitions)}
    ]
    for group in files, names:
        counts = collections.Counter(name for name in group if not name.startswith("_"))
        assert [name for name, count in counts.items() if count > 1] == []


def test_tests_share_only_helper_modules():
    for name, tree in parsed("tests").items():
        assert not [x for x in imported(tree) if x.startswith("tests.") and ".test_" in x], name


def test_importing_loads_no_extra_and_starts_no_backend():
    script = """
import sys, jax
before = dict(jax.config.values)
import smoothjax
assert all(jax.config.values[name] == value for name, value in before.items())
jax.config.update("jax_num_cpu_devices", 3)
extras = {"matplotlib", "sklearn", "pandas", "PIL", "torch"}
print(jax.device_count("cpu"), extras & set(sys.modules))"""
    assert finish(python("-c", script)).endswith("3 set()\n")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="`examples` extra"):
        sj.plot.votes([1, 2])


def public_names():
    """Each name as a user writes it, with its value."""
    for module in sj, sj.models, sj.datasets, sj.plot:
        for name in sorted(set(module.__all__) - {"__version__", "datasets", "models", "plot"}):
            yield f"{module.__name__}.{name}", getattr(module, name)


def reference():
    return "\n".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))


def test_every_public_name_is_in_the_reference_once():
    entries = re.findall(r"^::: (smoothjax\S*)", reference(), re.MULTILINE)
    assert sorted(entries) == sorted(name for name, _ in public_names())


def test_every_public_name_has_a_docstring():
    for name, value in public_names():
        if callable(value):
            # A dataclass makes up a `__doc__` if it has none, so this reads the source.
            (definition,) = ast.parse(inspect.getsource(value)).body
            assert ast.get_docstring(definition), name


def test_every_public_function_has_an_example():
    functions = {name: value for name, value in public_names() if inspect.isfunction(value)}
    docstrings = [function.__doc__.partition(">>>")[2] for function in functions.values()]
    examples = "\n".join([reference(), *docstrings])
    calls = [name.replace("smoothjax.", "sj.") + "(" for name in functions]
    assert [call for call in calls if call not in examples] == []

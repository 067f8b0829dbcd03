"""The layout, and the names that are promised."""

import ast
import sys

import pytest

import smoothjax as sj
from tests.helpers import ROOT, finish, python

LAYERS = [
    {"__init__", "__main__"},
    {"_cli"},
    {"plot", "models", "datasets"},
    {"_reports"},
    {"_runs"},
    {"_certification", "_training"},
    {"_torch"},
    {"_sampling"},
    {"_backend", "_guards"},
    {"_program"},
    {"_data", "_devices"},
    {"_noise"},
    {"_bounds"},
    {"_files", "_display", "_pytree"},
    {"_validation", "_version"},
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}


def test_imports_point_down():
    for path in (ROOT / "smoothjax").rglob("*.py"):
        own = path.relative_to(ROOT / "smoothjax").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom):
                modules = [f"{node.module}.{alias.name}" for alias in node.names]
            for package, *rest in (module.split(".") for module in modules):
                assert "_src" not in rest and package != "scipy", path
                if package == "smoothjax":
                    assert rest[0] == own or DEPTH[rest[0]] > DEPTH[own], (path, rest)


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


@pytest.mark.parametrize("module", [sj, sj.models, sj.datasets, sj.plot])
def test_every_public_name_is_in_the_reference(module):
    reference = (ROOT / "docs" / "api.md").read_text().splitlines()
    for name in set(module.__all__) - {"__version__", "datasets", "models", "plot"}:
        assert f"::: {module.__name__}.{name}" in reference
        assert getattr(module, name).__doc__

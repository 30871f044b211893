"""Imports run one way, including those inside functions and those only for types."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# A module may reach those in later rows, by any route, and none in its own row or an earlier one.
LAYERS = [
    ["drgrpo.cli"],
    ["drgrpo.experiments", "drgrpo.doctor"],
    ["drgrpo.trainer"],
    ["drgrpo.rollout", "drgrpo.update", "drgrpo.rewards"],
    ["drgrpo.hf", "drgrpo.data"],
    ["custom_ops"],
]


def is_within(name, package):
    return f"{name}.".startswith(f"{package}.")


def read_imports(root):
    """For each module, pairs of a module that it imports and the name that it takes from there, if any."""
    imports = {}
    for path in (*root.glob("drgrpo/**/*.py"), *root.glob("custom_ops/**/*.py")):
        parts = path.relative_to(root).with_suffix("").parts
        found = imports[".".join(parts).removesuffix(".__init__")] = []
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                found += [(alias.name, None) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), ".".join(parts[:-1]))
                found += [(source, alias.name) for alias in node.names if alias.name != "__version__"]
    return imports


def routes_from(package, imports):
    """Each module that `package` reaches, with a chain of imports that leads to it."""
    routes = {module: [module] for module in imports if is_within(module, package)}
    queue = list(routes)
    for module in queue:
        for source, name in imports.get(module, ()):
            target = f"{source}.{name}" if f"{source}.{name}" in imports else source
            if target not in routes:
                routes[target] = [*routes[module], target]
                queue.append(target)
    return routes


def routes_upward(imports):
    above, found = set(), []
    for layer in LAYERS:
        above.update(layer)
        for package in layer:
            for module, route in routes_from(package, imports).items():
                if any(is_within(module, other) for other in above - {package}):
                    found.append(" > ".join(route))
    return found


@pytest.fixture(scope="module")
def imports():
    return read_imports(ROOT)


def test_no_layer_reaches_one_above_it(imports):
    assert {package for layer in LAYERS for package in layer} <= imports.keys()
    assert routes_upward(imports) == []


def test_a_late_and_indirect_import_upward_is_found(tmp_path):
    (tmp_path / "drgrpo").mkdir()
    for name, source in {
        "hf": "def f():\n from . import tools",
        "tools": "from .trainer import T",
        "trainer": "",
    }.items():
        (tmp_path / "drgrpo" / f"{name}.py").write_text(source)
    assert routes_upward(read_imports(tmp_path)) == ["drgrpo.hf > drgrpo.tools > drgrpo.trainer"]


def test_the_ops_know_neither_drgrpo_nor_transformers(imports):
    reached = {module.partition(".")[0] for module in routes_from("custom_ops", imports)}
    assert "torch" in reached and not reached & {"drgrpo", "transformers", "peft"}


def test_only_hf_imports_the_internals_of_transformers(imports):
    users = {module for module, found in imports.items() for source, _ in found if source.startswith("transformers.")}
    assert users and [module for module in users if not is_within(module, "drgrpo.hf")] == []

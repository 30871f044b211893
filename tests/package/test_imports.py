"""Imports run one way, including those inside functions and those only for types."""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# A part of `drgrpo` may import those in later rows, and none in its own row or an earlier one.
LAYERS = [
    ["__main__"],
    ["cli", "trl"],
    ["__init__"],
    ["experiments"],
    ["train", "hf"],
    ["agents"],
    ["rollout", "update", "rewards", "run"],
    ["models", "data"],
    ["config", "trajectory", "recipes"],
    ["utils"],
]


def read_imports(root):
    """The modules that each file imports. A package's own file is `package.__init__`."""
    paths = [*root.glob("drgrpo/**/*.py"), *root.glob("custom_ops/**/*.py")]
    imports = {".".join(path.relative_to(root).with_suffix("").parts): set() for path in paths}

    def module_of(*names):
        return next((x for name in names for x in (name, f"{name}.__init__") if x in imports), names[-1])

    for path, (module, found) in zip(paths, imports.items(), strict=True):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                found.update(module_of(alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
                found.update(module_of(f"{source}.{x.name}", source) for x in node.names if x.name != "__version__")
    return imports


def part_of(module):
    return module.split(".")[1] if module.startswith("drgrpo.") else None


def imports_upward(imports):
    """A file outside every layer is a KeyError."""
    row = {part: index for index, layer in enumerate(LAYERS) for part in layer}
    return [
        f"{module} > {target}"
        for module, targets in imports.items()
        if part_of(module) and row[part_of(module)] >= 0
        for target in targets
        if part_of(target) not in (None, part_of(module)) and row[part_of(target)] <= row[part_of(module)]
    ]


@pytest.fixture(scope="module")
def imports():
    return read_imports(ROOT)


def test_every_file_is_in_a_layer_and_imports_only_from_below(imports):
    assert {part_of(module) for module in imports} - {None} == {part for layer in LAYERS for part in layer}
    assert imports_upward(imports) == []


def test_no_files_import_each_other_in_a_cycle(imports):
    assert set(graphlib.TopologicalSorter(imports).static_order()) > imports.keys()


def test_a_late_import_upward_is_found(tmp_path):
    (tmp_path / "drgrpo").mkdir()
    for name, source in {"rollout": "def f():\n from . import train", "train": "from .rollout import f"}.items():
        (tmp_path / "drgrpo" / f"{name}.py").write_text(source)
    assert imports_upward(read_imports(tmp_path)) == ["drgrpo.rollout > drgrpo.train"]
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(read_imports(tmp_path)).prepare()


def test_the_ops_know_neither_drgrpo_nor_transformers(imports):
    reached = {x.partition(".")[0] for module, found in imports.items() if not part_of(module) for x in found}
    assert "torch" in reached and not reached & {"drgrpo", "transformers", "peft"}


def test_no_models_own_file_is_imported_before_it_is_needed(imports):
    users = {module for module, found in imports.items() if any(x.startswith("transformers.models.") for x in found)}
    assert not users

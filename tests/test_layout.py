"""Imports point down the list of packages, and only the packages that need torch import it."""

import ast
from pathlib import Path

import pytest

import sentei

ROOT = Path(sentei.__file__).parent
ORDER = [
    ["__main__"],
    ["cli"],
    ["timing"],
    ["shrinking"],
    ["report"],
    ["dnn", "fastmath"],
    ["storage"],
    ["runtime"],
    ["interchange"],
    ["adaptation"],
    ["channels"],
    ["targets"],
    ["graph"],
    ["kernels"],
    ["codegen"],
    ["atomic"],
    ["errors"],
]
LEVEL = {package: level for level, packages in enumerate(ORDER) for package in packages}
USE_TORCH = ("channels/", "adaptation/", "shrinking/", "interchange/torch_in/", "storage/models.py", "cli/")
MODULES = [path.relative_to(ROOT).as_posix() for path in sorted(ROOT.rglob("*.py")) if path != ROOT / "__init__.py"]


def imports(module, anywhere):
    tree = ast.parse((ROOT / module).read_text(encoding="utf-8"))
    for node in ast.walk(tree) if anywhere else tree.body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", LEVEL)
def test_imports_point_down(package):
    for module in (each for each in MODULES if each.split("/")[0].removesuffix(".py") == package):
        used = {name.split(".")[1] for name in imports(module, anywhere=True) if name.startswith("sentei.")}
        assert all(LEVEL[other] > LEVEL[package] for other in used & LEVEL.keys() - {package}), (module, used)


def test_every_package_has_its_place():
    assert {module.split("/")[0].removesuffix(".py") for module in MODULES} == LEVEL.keys()


def test_torch_stays_where_it_is_needed():
    users = [module for module in MODULES if any(name.split(".")[0] == "torch" for name in imports(module, False))]
    assert [module for module in users if not module.startswith(USE_TORCH)] == []

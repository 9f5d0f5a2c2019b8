"""What import-linter cannot see."""

import ast
from pathlib import Path

import loadmaster
from loadmaster.config.parallelism import LAYOUTS

SOURCE = Path(loadmaster.__file__).parent


def test_only_the_cost_model_compares_a_layouts_name():
    found = []
    for path in set(SOURCE.rglob("*.py")) - set(SOURCE.glob("planner/cost/*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Compare | ast.Match) and "layout" in ast.unparse(node):
                names = {each.value for each in ast.walk(node) if isinstance(each, ast.Constant)} & LAYOUTS.keys()
                found += [f"{path.name}:{node.lineno}: {name}" for name in names]
    assert not found


def test_no_package_hides_a_public_name():
    assert not {path.stem for path in SOURCE.iterdir()} & set(loadmaster.__all__)

"""The package as a whole: what it imports, and that it works once installed."""

import ast
import graphlib
import re
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests import typed_program

ROOT = Path(__file__).parent.parent
LAYERS = ["minigrad", "optim", "models"]  # each may import those before it
SOURCES = sorted(p.relative_to(ROOT) for layer in LAYERS for p in (ROOT / layer).rglob("*.py"))

SNIPPET = """
from minigrad import data, models
images, labels = data.digits()
rbm = models.RBM(n_visible=64, n_hidden=16, seed=0)
before = rbm.log_likelihood(images > .5).mean()
rbm.fit(images > .5, epochs=20, batch_size=100, method="pcd", k=1)
assert rbm.log_likelihood(images > .5).mean() > max(before, -24)
assert abs(float(rbm.log_partition(method="ais")) - float(rbm.log_partition(method="exact"))) < 0.3
assert rbm.transform(images > .5).shape == (1797, 16) and rbm.sample(3).shape == (3, 64)
"""


def imported_names(path):
    for node in ast.walk(ast.parse((ROOT / path).read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way_and_use_no_private_name():
    faults = []
    for path in set(SOURCES) - {Path("minigrad/__init__.py")}:
        level = LAYERS.index(path.parts[0])
        for name in imported_names(path):
            package, *rest = name.split(".")
            if package in ("examples", "tests", "torch", "jax", "autograd"):
                faults.append((path, name))
            if package == "minigrad" and rest:
                used = LAYERS.index(rest[0]) if rest[0] in LAYERS else 0
                if used > level or (used < level and any(part.startswith("_") for part in rest)):
                    faults.append((path, name))
    assert faults == []


def test_the_core_and_its_guards_stand_on_arrays_alone():
    order = ["arrays", "core", "guards"]
    for path in SOURCES:
        if path.parts[1] in order:
            used = {n.split(".")[1] for n in imported_names(path) if n.startswith("minigrad.")}
            assert used <= set(order[: order.index(path.parts[1]) + 1]), path


def imports_that_run(node):
    """The `from ... import` statements at any depth, less those for type checkers alone."""
    if isinstance(node, ast.ImportFrom):
        yield node
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports_that_run(child)


def test_the_core_has_no_import_cycle():
    files = {path.stem: path for path in (ROOT / "minigrad/core").glob("*.py")}
    needs = {name: set() for name in files}
    for name, path in files.items():
        for statement in imports_that_run(ast.parse(path.read_text(encoding="utf-8"))):
            if statement.module == "minigrad.core":
                needs[name] |= {a.name if a.name in files else "__init__" for a in statement.names}
            elif statement.module.startswith("minigrad.core."):
                needs[name].add(statement.module.split(".")[2])
    order = list(graphlib.TopologicalSorter(needs).static_order())  # which raises on a cycle
    assert (order[0], order[-1]) == ("graph", "__init__")


def test_the_typed_program_runs():
    assert typed_program.main() > 0


def test_import_loads_only_numpy_prints_nothing_and_changes_no_numpy_state():
    program = (
        "import sys, numpy as np\n"
        "state = lambda: (np.geterr(), np.get_printoptions())\n"
        "modules, before = set(sys.modules), state()\n"
        "import minigrad\n"
        "assert state() == before\n"
        "new = {name.split('.')[0] for name in set(sys.modules) - modules}\n"
        "print(sorted(new - sys.stdlib_module_names - {'numpy', '_missing_stdlib_info'}))"
    )
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True)
    assert (result.stdout.strip(), result.stderr) == (b"['minigrad']", b"")


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_works_beside_a_users_own_modules(origin, tmp_path):
    def run(*command, cwd=tmp_path):
        subprocess.run(command, cwd=cwd, check=True)

    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "datasets", "runs"))
    if origin == "git":
        run("git", "init", "-q", cwd=source)
        run("git", "add", ".", cwd=source)
        run("git", "-c", "user.name=t", "-c", "user.email=t@t", "commit", "-qm", "t", cwd=source)
        requirement = f"git+{source.as_uri()}"
    else:
        run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", source)
        (requirement,) = tmp_path.glob("*.whl")
        expected = {f"minigrad/{path.as_posix().removeprefix('minigrad/')}" for path in SOURCES}
        assert expected | {"minigrad/py.typed"} <= set(zipfile.ZipFile(requirement).namelist())

    venv.create(tmp_path / "env", with_pip=True)
    python = tmp_path / "env" / "bin" / "python"
    run(python, "-E", "-m", "pip", "install", "-q", requirement, f"numpy=={np.__version__}")
    for name in ("models", "optim"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module was imported')")
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    (program,) = re.findall(r"^```python\n(.*?)^```", readme, re.MULTILINE | re.DOTALL)
    (tmp_path / "program.py").write_text(program + SNIPPET, encoding="utf-8")
    run(python, "-E", "program.py")

"""The package as it is imported and installed."""

import ast
import shutil
import sys
from collections import Counter

import networkx as nx
import pytest

import gputopo
from tests.machines import matrix
from tests.shell import REPOSITORY


def test_import_loads_no_third_party_library(shell):
    source = """
import sys
before = set(sys.modules)
import gputopo
added = {name.partition(".")[0] for name in set(sys.modules) - before}
print(added - sys.stdlib_module_names)
"""
    assert shell.run(sys.executable, "-c", source).stdout == "{'gputopo'}\n"


def test_every_public_name_loads():
    assert [getattr(gputopo, name).__name__ for name in gputopo.__all__] == gputopo.__all__


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_outside_the_checkout(shell, tmp_path, origin):
    clone, site = tmp_path / "clone", tmp_path / "site"
    shutil.copytree(REPOSITORY / "gputopo", clone / "gputopo")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(REPOSITORY / name, clone)
    pip = [sys.executable, "-m", "pip"]
    offline = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index"]
    if origin == "wheel":
        assert shell.run(*pip, "wheel", *offline, clone).status == 0
        (package,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", clone, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for arguments in (["init"], ["add", "."], ["commit", "-m", "Test"]):
            assert shell.run(*git, *arguments).status == 0
        package = f"git+{clone.as_uri()}"
    assert shell.run(*pip, "install", *offline, "--target", site, package).status == 0
    shell.env["PYTHONPATH"] = str(site)
    shell.python(f"""
        from gputopo.bandwidth import KERNEL_SOURCE
        assert gputopo.__file__.startswith({str(site)!r})
        assert gputopo.check(gputopo.sample("h100-nvl-8"))
        assert "copy16" in KERNEL_SOURCE.read_text()
    """)
    assert (site / "gputopo" / "py.typed").exists()
    command = [site / "bin" / "gputopo", "check", "-", "--model", "H100 NVL"]
    assert shell.run(*command, stdin=matrix(2)).status == 1


def test_no_modules_import_each_other_in_a_circle():
    imports = pytest.importorskip("grimp").build_graph("gputopo", cache_dir=None)
    graph = nx.DiGraph({m: imports.find_modules_directly_imported_by(m) for m in imports.modules})
    assert [group for group in nx.strongly_connected_components(graph) if len(group) > 1] == []


def test_no_two_classes_have_one_name():
    trees = (ast.parse(path.read_text()) for path in (REPOSITORY / "gputopo").rglob("*.py"))
    classes = (node for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    names = Counter(node.name.lstrip("_") for node in classes)
    assert [name for name, count in names.items() if count > 1] == []

"""Imports point one way, and `import optaxext` stays light."""

import ast
import pathlib
import subprocess
import sys

import pytest

import optaxext as ox

PACKAGE = pathlib.Path(ox.__file__).parent
LAYERS = [
    {"demo"},
    # `config` finds its names in the public interface, which loads it on first use.
    {"__init__", "config", "checkpoint", "interop", "nnx", "plot", "_migrations"},
    {"_inspect"},
    {"_step"},
    {"_plan"},
    {"_attention", "_rewrite", "_roles"},
    {"_advice"},
    {"presets", "extend"},
    {"_wrappers"},
    {"_optimizers", "_links", "schedules"},
    {"_protocol"},
    {"_kernels", "_math"},
    {"_tree"},
    {"_program"},
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}
FILES = sorted(PACKAGE.rglob("*.py"))


def imports(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def layer_of(module):
    second = [*module.split("."), "__init__"][1]
    return second if second in DEPTH else "__init__"


def test_imports_point_down():
    upward = [
        (str(file.relative_to(PACKAGE)), module)
        for file in FILES
        for module in imports(file)
        if module.split(".")[0] == "optaxext"
        and DEPTH[layer_of(module)] < DEPTH[file.relative_to(PACKAGE).parts[0].removesuffix(".py")]
    ]
    assert upward == []


def test_the_demo_uses_the_public_interface_alone():
    modules = [module for file in (PACKAGE / "demo").rglob("*.py") for module in imports(file)]
    assert "optaxext" in modules
    assert [module for module in modules if module.startswith("optaxext._")] == []


def test_no_private_jax_is_used():
    assert [file.name for file in FILES if "jax._src" in file.read_text(encoding="utf-8")] == []


def test_importing_loads_neither_flax_orbax_nor_matplotlib():
    code = "import sys, optaxext; print(sorted({'flax', 'orbax', 'matplotlib', 'ruamel.yaml'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"


@pytest.mark.slow
def test_the_edges_load_on_first_use():
    # In this process, other tests have imported them already.
    code = """if True:
        import sys, optaxext as ox
        for name in ["checkpoint", "config", "interop", "nnx", "plot"]:
            assert f"optaxext.{name}" not in sys.modules, name
            assert name in dir(ox), name
            assert getattr(ox, name).__name__ == f"optaxext.{name}"
    """
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_an_unknown_name_is_an_attribute_error():
    assert not hasattr(ox, "adam")

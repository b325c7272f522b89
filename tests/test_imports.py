import ast
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Each may import only itself and those before it.
ORDER = "vector_hub display models export runtime data extraction evaluation methods analysis serving bias cli".split()


def level(module):
    top, *rest = module.split(".")
    return ORDER.index(top if top == "vector_hub" else rest[0])


def imports_of(node):
    if isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{name.name}" for name in node.names)
    elif isinstance(node, ast.Import):
        yield from (name.name for name in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports_of(child)


def test_imports_go_one_way():
    upward = []
    for path in [*ROOT.glob("steerwrap/*/**/*.py"), *ROOT.glob("vector_hub/**/*.py")]:
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for name in imports_of(ast.parse(path.read_text(encoding="utf-8"))):
            is_public_name = name.count(".") == 1 and module.startswith("steerwrap.cli")
            if name.startswith(("steerwrap.", "vector_hub.")) and not is_public_name and level(name) > level(module):
                upward.append((module, name))
    assert not upward


def loaded_by(code):
    script = f"import sys\n{code}\nprint(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_steering_loads_nothing_for_plots_statistics_or_the_command_line():
    modules = loaded_by("from steerwrap import SteeredModel, SteeringVector")
    assert not modules & {"matplotlib", "scipy", "pandas", "typer", "rich", "peft", "gguf"}
    rooms = {module.split(".")[1] for module in modules if module.startswith("steerwrap.")}
    assert rooms == {"models", "runtime"}


def test_help_needs_no_torch():
    assert "torch" not in loaded_by("import steerwrap.cli")

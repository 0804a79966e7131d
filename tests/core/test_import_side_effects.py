import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import veridical

PACKAGE_DIRECTORY = Path(veridical.__file__).parent
INHERITED_VARIABLES = {"HOME", "PATH", "PYTHONPATH", "SYSTEMROOT", "USERPROFILE"}
SCRIPT = """
import contextlib, importlib, json, logging, os, sys, warnings
import PIL.Image

def get_state():
    return {
        "os.environ": {f"{name}={value}" for name, value in os.environ.items()},
        "working directory": os.getcwd(),
        "warnings.filters": list(warnings.filters),
        "MAX_IMAGE_PIXELS": PIL.Image.MAX_IMAGE_PIXELS,
        "root logging handlers": list(logging.root.handlers),
        "sys.path": list(sys.path),
    }

statements, modules = json.load(sys.stdin)
for statement in statements:
    with contextlib.suppress(ModuleNotFoundError):  # An extra that is not installed.
        exec(statement, {})
state, changes = get_state(), []
for module in modules:
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name.startswith("veridical"):
            raise
    previous, state = state, get_state()
    changes += [f"{module} changed {key}" for key in state if state[key] != previous[key]]
print(json.dumps(changes))
"""


def list_third_party_imports(path):
    """Return the module-level import statements of `path` that are not for veridical."""
    nodes = ast.parse(path.read_text(encoding="utf-8")).body
    statements = [ast.unparse(n) for n in nodes if isinstance(n, ast.Import | ast.ImportFrom)]
    return [text for text in statements if not text.split()[1].startswith(("veridical", "."))]


def test_importing_every_module_leaves_global_state_unchanged():
    paths = sorted(path for path in PACKAGE_DIRECTORY.rglob("*.py") if path.stem != "__main__")
    statements = sorted({text for path in paths for text in list_third_party_imports(path)})
    names = (path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("") for path in paths)
    modules = [".".join(name.parts).removesuffix(".__init__") for name in names]
    # Other variables are dropped, since this process may have set them by importing veridical.
    inherited = {k: v for k, v in os.environ.items() if k in INHERITED_VARIABLES}
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        input=json.dumps([statements, modules]),
        env=inherited,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    assert json.loads(result.stdout.splitlines()[-1]) == []

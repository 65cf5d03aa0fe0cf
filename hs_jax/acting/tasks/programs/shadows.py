"""Prints, as JSON, what in the folders that follow would be imported in place of a module of this Python's own."""

import importlib.util
import json
import pkgutil
import sys
from pathlib import Path

# The library also tries modules of other platforms, and goes on if they are missing.
TRIED = {"org", "msvcrt", "nt", "winreg", "_winapi", *getattr(sys, "stdlib_module_names", ())}

if __name__ == "__main__":
    found = []
    for folder in sys.argv[1:]:
        importable = {module.name for module in pkgutil.iter_modules([folder])} - {"__main__"}
        taken = {"org", *(name for name in importable if name in TRIED or importlib.util.find_spec(name))}
        for path in Path(folder).glob("*"):
            if path.name.partition(".")[0] in taken and path.suffix in ("", ".py", ".pyc", ".so"):
                found.append(str(path))
    print(json.dumps(found))

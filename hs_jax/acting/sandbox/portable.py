"""Copies the Python that runs it into a folder, with its loader and libraries, so that the copy runs in any image.

The copy has only the modules that the supervisor and the steward use. This runs on Python 3.8 or later, on Linux.
"""

import compileall
import ctypes
import importlib
import os
import shutil
import sys
from pathlib import Path

MODULES = "__future__ _socket encodings.ascii encodings.latin_1 json resource select shutil struct warnings"


class LoadedFile(ctypes.Structure):
    _fields_ = (("address", ctypes.c_void_p), ("path", ctypes.c_char_p))


def loaded_files() -> "list[Path]":
    """By the names that the loader looks for, which /proc would give with their links resolved."""
    paths: "list[bytes]" = []

    def note(file: "ctypes._Pointer[LoadedFile]", size: int, data: int) -> int:
        paths.append(file[0].path)
        return 0

    visitor = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(LoadedFile), ctypes.c_size_t, ctypes.c_void_p)
    ctypes.CDLL(None).dl_iterate_phdr(visitor(note), None)
    return [Path(os.fsdecode(path)) for path in paths if path.startswith(b"/")]


def copy_python(folder: Path) -> None:
    os.umask(0o022)
    for name in MODULES.split():
        importlib.import_module(name)
    library = Path(os.__file__).parent
    inside = Path(getattr(sys, "platlibdir", "lib"), library.name)
    modules = {Path(module.__file__) for module in sys.modules.values() if getattr(module, "__file__", None)}  # type: ignore[arg-type]
    files = {Path("bin/py"): Path(sys.executable)}
    for path in modules:
        files[inside / (path.relative_to(library) if path.suffix == ".py" else f"lib-dynload/{path.name}")] = path
    for path in set(loaded_files()) - modules:
        files[Path("ld.so") if path.name.startswith(("ld-", "ld64.")) else Path("lib", path.name)] = path
    for target, source in files.items():
        (folder / target).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, folder / target)
        (folder / target).chmod(0o755)
    compileall.compile_dir(str(folder / inside), quiet=2)


if __name__ == "__main__":
    copy_python(Path(sys.argv[1]))

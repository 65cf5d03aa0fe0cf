"""conda_install.py FOLDER SPEC...: installs conda-forge packages for setup.sh, under a Python as old as 3.10."""

import asyncio
import sys
from pathlib import Path

import rattler


async def install(folder: Path, specs: list[str]) -> None:
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, folder, execute_link_scripts=False, show_progress=False)


if __name__ == "__main__":
    asyncio.run(install(Path(sys.argv[1]).resolve(), sys.argv[2:]))

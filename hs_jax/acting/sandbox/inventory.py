"""What a sandbox offers. Scores depend on it, so an evaluation records it."""

import json
from typing import Any

from hs_jax.acting.sandbox.factory import image_digest, make_sandbox
from hs_jax.core.settings import SandboxSettings

_PROBE = """
import importlib.metadata, json, platform, shutil
names = "awk bash cargo curl g++ gcc git go java jq make node npm perl pip pytest R ruby sed sqlite3 unzip wget zip"
print(json.dumps({
    "python": platform.python_version(),
    "packages": {str(d.metadata["Name"]): d.version for d in importlib.metadata.distributions()},
    "programs": [name for name in names.split() if shutil.which(name)],
}, sort_keys=True))
"""


async def take_inventory(settings: SandboxSettings) -> dict[str, Any]:
    async with make_sandbox(settings, "/root/workspace") as sandbox:
        result = await sandbox.run(["python3", "-c", _PROBE], seconds=60)
    found = json.loads(result.stdout) if result.exit_code == 0 else {"python": None, "packages": {}, "programs": []}
    return found | ({"image": image_digest(settings)} if settings.image else {})

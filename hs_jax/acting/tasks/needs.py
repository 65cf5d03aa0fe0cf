"""What a task may need. One that lacks something is skipped with the reason, and never scored 0."""

from collections.abc import Iterable, Mapping

from hs_jax.acting.browser.devtools import CHROMIUM
from hs_jax.acting.sandbox.factory import make_sandbox
from hs_jax.acting.tasks.backstage import Backstage
from hs_jax.core.errors import first_few
from hs_jax.core.settings import SandboxSettings, Settings

NETWORK, JUDGE, JUDGE_IMAGES, IMAGES = "network", "judge", "judge images", "images"
REGISTRY = "registry"  # Its image is built here, so a cluster has to be given it.
BROWSER = "browser"
YAML, PYTEST, GIT, DOCUMENTS, SERVICES = "PyYAML", "pytest", "git", "document readers", "mock services"

_EXTRA = "pip install '.[suites]' in a clone of hs_jax, or for a container use sandboxes/Containerfile"
_DESCRIPTIONS = {
    NETWORK: "the network (set sandbox.network)",
    JUDGE: "a judge (set judge.url and judge.model)",
    JUDGE_IMAGES: "a judge that reads images (set judge.images)",
    IMAGES: "a model to be shown the pictures in its prompt or files, which is not supported",
    REGISTRY: "a registry from which the cluster can pull its image (set sandbox.registry)",
    YAML: "PyYAML in the sandbox's Python",
    PYTEST: "pytest in the sandbox's Python",
    GIT: "git in the sandbox",
    BROWSER: f"{CHROMIUM} in the sandbox (WITH_BROWSER=1 launch/setup.sh, or add it to the image)",
    DOCUMENTS: f"readers for Office and PDF files ({_EXTRA})",
    SERVICES: f"the packages of its mock services and grader ({_EXTRA})",
}
_COMMANDS = {
    YAML: ["python3", "-c", "import yaml"],
    PYTEST: ["python3", "-c", "import pytest"],
    GIT: ["git", "--version"],
    BROWSER: ["sh", "-c", f"command -v {CHROMIUM}"],
}
_MODULES = {
    DOCUMENTS: ("mammoth", "openpyxl", "pdfplumber", "PIL.Image", "pptx"),
    SERVICES: ("fastapi", "httpx", "pydantic", "pypdf", "uvicorn", "yaml"),
}
_PROBED: dict[tuple[str, SandboxSettings], bool] = {}


async def skip_reason(needs: Iterable[str], settings: Settings) -> str:
    """Empty if the task can run. A need that is not named above is never met, and is its own description."""
    lacking = [need for need in needs if not await _is_met(need, settings)]
    # What no setting can give is the whole reason: advice on the rest would lead nowhere.
    lacking = [need for need in lacking if need == IMAGES or need not in _DESCRIPTIONS] or lacking
    return f"needs {' and '.join(_DESCRIPTIONS.get(need, need) for need in lacking)}" if lacking else ""


def by_reason(skipped: Mapping[str, str]) -> list[str]:
    """A line for each reason, with the first few of its tasks."""
    lines = []
    for reason in dict.fromkeys(skipped.values()):
        keys = [key for key in skipped if skipped[key] == reason]
        lines.append(f"Skipped, as it {reason}: {first_few(keys)}")
    return lines


async def _is_met(need: str, settings: Settings) -> bool:
    if need == REGISTRY:
        return settings.sandbox.kind != "kubernetes" or bool(settings.sandbox.registry)
    if need not in _COMMANDS | _MODULES:
        offered = {NETWORK: settings.sandbox.network, JUDGE: settings.judge.url, JUDGE_IMAGES: settings.judge.images}
        return bool(offered.get(need))
    if (key := (need, settings.sandbox)) not in _PROBED:
        _PROBED[key] = await _probe(*key)
    return _PROBED[key]


async def _probe(need: str, settings: SandboxSettings) -> bool:
    if need in _COMMANDS:
        async with make_sandbox(settings, "/root/workspace") as sandbox:
            return (await sandbox.run(_COMMANDS[need], seconds=60)).exit_code == 0
    async with Backstage(settings) as backstage:
        workshop = await backstage.open_workshop()
        return await workshop.has(_MODULES[need])

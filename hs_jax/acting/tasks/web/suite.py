"""What the suites of pages have in common."""

from collections.abc import Mapping
from typing import Any

from hs_jax.acting.browser.site import Page
from hs_jax.acting.browser.tools import task_tools
from hs_jax.acting.browser.visit import Visit
from hs_jax.acting.tasks.backstage import Backstage
from hs_jax.acting.tasks.needs import BROWSER
from hs_jax.core.protocols import Task


def page_task(task_id: str, prompt: str, page: Page, backstage: Backstage, metadata: Mapping[str, Any]) -> Task:
    """It has no workspace, and its browser runs backstage. So a shell of the agent's is in another sandbox."""
    visit = Visit(page, backstage.open_browser)
    tools = task_tools(visit)
    return Task(task_id, prompt, visit.grade, workspace="", metadata=metadata, tools=tools, needs=(BROWSER,))

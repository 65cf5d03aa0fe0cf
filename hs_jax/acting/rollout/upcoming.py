"""Starts to build or pull the images of tasks that will run soon, on the machine where episodes run."""

import contextlib
from collections.abc import Iterable

from hs_jax.acting.sandbox.images import start_preparing
from hs_jax.acting.tasks.catalog import Catalog
from hs_jax.core.errors import UserError
from hs_jax.core.settings import SandboxSettings


def prepare_images(catalog: Catalog, keys: Iterable[str], settings: SandboxSettings) -> None:
    """Returns at once. They are prepared in this order."""
    for suite, task_id in (catalog.entries[key] for key in keys if key in catalog.entries):
        with contextlib.suppress(UserError, OSError):  # That task's own episodes will tell of it.
            if recipe := suite.image_of(task_id):
                start_preparing(recipe, settings)

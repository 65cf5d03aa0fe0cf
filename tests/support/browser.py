"""The system's headless Chromium, driven by Playwright, in a network namespace of its own."""

import contextlib
import shlex
import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from tests.support.offline import NO_NETWORK

CHROMIUM = next(filter(None, map(shutil.which, ["chromium-headless-shell", "chromium", "google-chrome"])), None)


@contextlib.contextmanager
def chromium():
    """Playwright talks to it through pipes, and switches off its background traffic."""
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        launcher = Path(folder, "chromium")
        launcher.write_text(f'#!/bin/sh\nexec {shlex.join([*NO_NETWORK, CHROMIUM])} "$@"\n')
        launcher.chmod(0o700)
        with contextlib.closing(playwright.chromium.launch(executable_path=launcher)) as browser:
            yield browser

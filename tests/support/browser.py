"""Headless Chromium, kept off the network."""

from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from support.live import need

_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]


@contextmanager
def open_browser():
    with sync_playwright() as playwright:
        expect.set_options(timeout=60_000)
        yield playwright.chromium.launch(executable_path=need("chromium"), args=_FLAGS)

"""A real Chromium that can reach nothing but loopback."""

from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.needs import on_path

# No name resolves, so neither a page nor the browser itself can reach anything but our own server.
_OFFLINE = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server", "--disable-quic"]

expect.set_options(timeout=20_000)


@contextmanager
def chromium(*flags):
    program = on_path("chromium", "chromium-browser")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*_OFFLINE, *flags])


@contextmanager
def tab(browser, **options):
    """A page whose scripts must neither fail nor break its policy."""
    with browser.new_context(**options) as context:
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
        yield page
    assert errors == []

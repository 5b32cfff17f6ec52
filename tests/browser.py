"""Headless Chromium, cut off from the network."""

import contextlib
import os
import shutil

from support import wait_for

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")
DRIVER = shutil.which("chromedriver")
_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--window-size=1240,900",
]


@contextlib.contextmanager
def chromium(profile):
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = BROWSER
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in (*_FLAGS, f"--user-data-dir={profile}", *["--no-sandbox"] * is_root):
        options.add_argument(flag)
    # Given the driver's path, Selenium does not go looking for one to download.
    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as browser:
        browser.set_network_conditions(offline=True, latency=0, throughput=0)
        yield browser


def visit(browser, path):
    """Open a report, and wait until its charts are drawn."""
    browser.get(path.resolve().as_uri())
    wait_for(lambda: browser.execute_script("return document.body.dataset.drawn"))


def emulate(browser, narrow, dark):
    """A phone's screen of 390 pixels with touch, or a desk's."""
    screen = {"width": 390 if narrow else 1240, "height": 900, "deviceScaleFactor": 1, "mobile": narrow}
    scheme = {"name": "prefers-color-scheme", "value": "dark" if dark else "light"}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    browser.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": narrow})
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [scheme]})


def tap(browser, element):
    script = """
        arguments[0].scrollIntoView({block: 'center', inline: 'start'});
        const box = arguments[0].getBoundingClientRect();
        return {x: box.left + 20, y: box.top + 8};
    """
    for kind, points in (("touchStart", [browser.execute_script(script, element)]), ("touchEnd", [])):
        browser.execute_cdp_cmd("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})

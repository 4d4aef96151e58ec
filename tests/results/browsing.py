"""Looking at a report in Chromium."""

import json


def open_report(browser, path, width=1200, scheme="light"):
    """Open the page, and see that it asked for nothing else, broke no rule, and fits the screen."""
    screen = dict(width=width, height=800, deviceScaleFactor=1, mobile=False)
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    browser.execute_cdp_cmd(
        "Emulation.setEmulatedMedia", {"features": [dict(name="prefers-color-scheme", value=scheme)]}
    )
    browser.get("about:blank")
    browser.get_log("performance")
    browser.get(path.as_uri())
    browser.execute_script("document.querySelectorAll('details').forEach(part => part.open = true)")
    messages = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    asked = [message["params"]["request"]["url"] for message in messages if "request" in message["params"]]
    assert [url.partition(":")[0] for url in asked if not url.startswith("data:")] == ["file"]
    assert browser.get_log("browser") == []
    assert browser.execute_script("return document.documentElement.scrollWidth") <= width


def texts(browser, selector):
    return [element.text for element in browser.find_elements("css selector", selector)]

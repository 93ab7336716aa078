"""Headless Chromium. For a picture of any run, from the root of the checkout:

python tests/support/browser.py RUN [OTHER_RUN] picture.png [--light] [--find TASK]
"""

import argparse
import shutil
import socket
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

from patchgym.viewer.feed import Feed
from patchgym.viewer.page import Server, export_page

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def find_chromium():
    return next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=FLAGS)
        yield browser
        browser.close()


@contextmanager
def serving(*runs, port=0):
    with Server([Feed(run) for run in runs], port) as server:
        connections, accept = [], server.get_request
        server.get_request = lambda: connections.append(accept()) or connections[-1]
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()
            for connection, _ in connections:  # as when its process ends
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)


def visit(page, url):
    page.goto(url)
    page.wait_for_selector("body[data-ready]")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("runs", nargs="+")
    parser.add_argument("picture")
    parser.add_argument("--light", action="store_true")
    parser.add_argument("--find", help="show the newest group whose task has this in its id")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        exported = Path(folder, "run.html")
        export_page([Feed(run) for run in options.runs], exported)
        page = browser.new_page(
            viewport={"width": 1440, "height": 860},
            device_scale_factor=1.5,
            color_scheme="light" if options.light else "dark",
        )
        visit(page, exported.as_uri())
        if options.find:
            page.locator(".row", has_text=options.find).first.click()
            page.locator(".group-head", has_text=options.find).first.wait_for()
        page.screenshot(path=options.picture)


if __name__ == "__main__":
    main()

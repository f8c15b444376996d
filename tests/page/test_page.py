"""The live page, in a real browser."""

import os
import shutil
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest
from programs import eventually, port_of, run, running
from selenium import webdriver
from wire import post_workers

FLAGS = """--headless --disable-gpu --disable-quic --no-first-run
    --disable-background-networking --disable-component-update --disable-sync"""
# In its first round rank 2 raises, and in its second ranks 1 and 3 never come.
WORKER = r"""
case $MUSTERPOINT_ROUND.$RANK in
0.2) printf 'Traceback (most recent call last):\n  File "train.py", line 88, in step\n%s\n' "$1" >&2; exit 1;;
1.0|1.2) exec musterpoint kv get "$2" --timeout 5m;;
*) exec sleep 300;;
esac
"""


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in FLAGS.split() + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


class Site:
    def __init__(self, browser, cleanup):
        self.browser, self.cleanup = browser, cleanup
        self.server = cleanup.enter_context(
            running(*"musterpoint serve --listen 127.0.0.1:0 --metrics 127.0.0.1:0".split())
        )
        self.port = port_of(self.server)
        self.url = f"http://{self.server.stdout.readline().split()[-1]}/"
        self.resize(900)

    def start_job(self, name, exception, key):
        for rank, host in enumerate(["gpu-0", "gpu-1", "gpu-2"]):
            options = f"-n 2 --nodes 2 --restarts 1 --store 127.0.0.1:{self.port}" + f" --node-rank {rank}" * (rank < 2)
            launcher = ["musterpoint", "run", *options.split(), "--job", name, "sh", "-c", WORKER, "sh", exception, key]
            self.cleanup.enter_context(
                running("unshare", "--uts", "sh", "-c", f'hostname {host}; exec "$@"', "sh", *launcher)
            )

    def text(self):
        return self.browser.execute_script("return document.body.innerText")

    def resize(self, width):
        metrics = {"width": width, "height": 1000, "deviceScaleFactor": 1, "mobile": width < 500}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)

    def check_layout(self, name):
        """Nothing is wider than a phone. Also saves what a desk, a phone and a colourless screen show."""
        for suffix, width, sight in [("", 900, "none"), ("-grey", 900, "achromatopsia"), ("-phone", 360, "none")]:
            self.resize(width)
            self.browser.execute_cdp_cmd("Emulation.setEmulatedVisionDeficiency", {"type": sight})
            assert self.browser.execute_script("return document.documentElement.scrollWidth") <= width
            if folder := os.environ.get("SCREENSHOTS"):
                Path(folder, f"{name}{suffix}.png").write_bytes(
                    self.browser.find_element("tag name", "main").screenshot_as_png
                )


@pytest.fixture
def site(browser):
    with ExitStack() as cleanup:
        yield Site(browser, cleanup)
        browser.get("about:blank")


def test_it_follows_a_job_by_itself_and_says_when_it_has_lost_the_server(site):
    site.browser.get(site.url)
    assert "No job or group is here" in site.text()
    site.start_job("training", "ValueError: the loss is nan", "default_pg/0/1")
    eventually(lambda: "missing 1, 3 of 4" in site.text() and "1 spare" in site.text())
    for expected in ["root cause: rank 2 on gpu-1", "the loss is nan", "0 …", "1 ?", "2 waiting: ranks 0, 2", "gpu-2"]:
        assert expected in site.text()
    site.check_layout("4")
    assert site.browser.get_log("browser") == []
    fetched = site.browser.execute_script("return performance.getEntriesByType('resource').map(entry => entry.name)")
    assert all(url.startswith(site.url) for url in fetched)

    site.server.send_signal(signal.SIGSTOP)
    eventually(lambda: "Lost the server" in site.text())
    assert "root cause" in site.text()
    site.server.send_signal(signal.SIGCONT)
    eventually(lambda: "Lost the server" not in site.text())


def test_names_keys_and_exceptions_stay_text(site):
    markup = "<img src=x onerror=alert(1)></pre>" + "w" * 100
    site.browser.get(site.url)
    site.start_job(f"job{markup}", f"Error{markup}", f"key{markup}")
    eventually(lambda: all(f"{kind}{markup}" in site.text() for kind in ["job", "Error", "key"]))
    assert site.browser.find_elements("tag name", "img") == []
    site.check_layout("markup")


def test_ten_thousand_ranks_are_a_small_page_that_keeps_its_folds(site):
    nodes = [(f"gpu-{node:04}", 8) for node in range(1250)]
    missing = [(17, 17), (4096, 4159), (9001, 9001)]
    waiting = [(0, 16), (18, 4095), (4160, 9000), (9002, 9999)]
    with post_workers(site.port, "large", nodes, waiting, missing, ["missing 17, 4096-4159, 9001 of 10000"]):
        eventually(lambda: "10000 ranks" in run("musterpoint", "status", "--store", f"127.0.0.1:{site.port}"))
        site.browser.get(site.url)
        assert "66 missing: ranks 17, 4096-4159, 9001" in site.text()
        timing = site.browser.execute_script("return performance.getEntriesByType('navigation')[0].toJSON()")
        print(f"{timing['decodedBodySize']} bytes, loaded in {timing['domComplete']:.0f} ms")
        assert timing["decodedBodySize"] < 200_000
        site.check_layout("10000")

        site.browser.find_element("tag name", "summary").click()
        before = site.text()
        eventually(lambda: site.text() != before)
        assert "gpu-1249" in site.text()

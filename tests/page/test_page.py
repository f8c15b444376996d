"""The live page, in a real browser."""

import os
import shutil
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest
from programs import eventually, finish, port_of, run, running
from selenium import webdriver
from selenium.webdriver import Keys
from wire import post_workers

FLAGS = """--headless --disable-gpu --disable-quic --no-first-run
    --disable-background-networking --disable-component-update --disable-sync"""
RAISE = r"""printf 'Traceback (most recent call last):\n  File a.py\n%s\n' "{}" >&2; exit 1"""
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

    def start_job(self, name, exception, key, store=None, flags=""):
        for rank, host in enumerate(["gpu-0", "gpu-1", "gpu-2"]):
            options = f"-n 2 --nodes 2 --restarts 1 --store {store or f'127.0.0.1:{self.port}'} {flags.format(rank)}"
            options += f" --node-rank {rank}" * (rank < 2)
            launcher = ["musterpoint", "run", *options.split(), "--job", name, "sh", "-c", WORKER, "sh", exception, key]
            self.cleanup.enter_context(
                running("unshare", "--uts", "sh", "-c", f'hostname {host}; exec "$@"', "sh", *launcher)
            )

    def launch(self, flags, script, host="gpu-0"):
        launcher = ["musterpoint", "run", *flags.split(), "sh", "-c", script]
        return self.cleanup.enter_context(
            running("unshare", "--uts", "sh", "-c", f'hostname {host}; exec "$@"', "sh", *launcher)
        )

    def job(self, name, script, flags="--nodes 1", host="gpu-0"):
        return self.launch(f"-n 1 --job {name} --store 127.0.0.1:{self.port} {flags}", script, host)

    def js(self, script):
        return self.browser.execute_script(script)

    def until_updated(self):
        def uptime():
            return self.js("return document.querySelector('header').innerText")

        for _ in range(2):
            before = uptime()
            eventually(lambda before=before: uptime() != before)

    def text(self):
        return self.browser.execute_script("return document.body.innerText")

    def resize(self, width, height=1000):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 500}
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

        site.browser.find_element("css selector", "[data-key=nodes] summary").click()
        before = site.text()
        eventually(lambda: site.text() != before)
        assert "gpu-1249" in site.text()


def test_trouble_comes_first_and_none_of_200_jobs_drops_out(site):
    for start in range(0, 196, 14):
        for job in [site.job(f"done-{index}", "true") for index in range(start, start + 14)]:
            finish(job)
    site.job("a-good-one", "exec sleep 300")
    site.job("short-of-nodes", "true", "--nodes 2")
    finish(site.job("z-failed", RAISE.format("KeyError: ไม่พบไฟล์ फ़ाइल 🙂")), 1)
    finish(site.job("done-0", "true", "--nodes 2 --timeout 0.2"), 1)
    site.browser.get(site.url)
    eventually(lambda: "1 running well" in site.text())
    headings = site.js("return [...document.querySelectorAll('h2')].map(heading => heading.innerText)")
    assert headings[:4] == [
        "✕ failed Job done-0",
        "✕ failed Job z-failed",
        "! gathering Job short-of-nodes",
        "▸ running Job a-good-one",
    ]
    for expected in [
        "1 of 2 nodes came",
        "ไม่พบไฟล์ फ़ाइल 🙂",
        "179 more jobs",
        *(f"done-{index}" for index in range(196)),
    ]:
        assert expected in site.text()
    assert site.browser.title == "✕ Musterpoint"
    timing = site.js("return performance.getEntriesByType('navigation')[0].toJSON()")
    print(f"{timing['decodedBodySize']} bytes, loaded in {timing['domComplete']:.0f} ms")
    assert timing["decodedBodySize"] < 200_000
    site.check_layout("200")


def test_updates_keep_the_selection_the_focus_the_folds_and_the_scroll_position(site):
    host = "gpu-0017.rack-12.hall-3.cluster.example.org"
    finish(site.job("training", RAISE.format("OSError: of an earlier run")), 1)
    fails = f"test $MUSTERPOINT_ROUND = 2 && exec sleep 300; {RAISE.format('ValueError: in round $MUSTERPOINT_ROUND')}"
    site.job("training", fails, "--nodes 1 --restarts 5", host)
    site.browser.get(site.url)
    eventually(lambda: "3 restarts left" in site.text() and "round 2, on 1 node" in site.text())
    assert "earlier run" not in site.text() and "Earlier runs under this name" in site.text()
    assert all(f"ValueError: in round {number}" in site.text() for number in (0, 1))
    site.check_layout("timeline")
    assert (
        site.js(f"return [...document.querySelectorAll('td')].find(cell => cell.innerText == '{host}').offsetHeight")
        < 35
    )

    site.resize(900, height=300)
    webdriver.ActionChains(site.browser).send_keys(Keys.TAB, Keys.TAB, Keys.ENTER).perform()
    site.js("getSelection().selectAllChildren(document.querySelector('.failure')); scrollTo(0, 200)")
    look = """return [getSelection().toString(), document.activeElement.parentNode.open,
        document.activeElement.parentNode.parentNode.dataset.key,
        Math.round(document.querySelector('[data-key="job training"]').getBoundingClientRect().top)]"""
    before = site.js(look)
    assert "ValueError: in round 1" in before[0] and before[1:3] == [True, "0"]
    # It goes above the other.
    finish(site.job("worse", "false"), 1)
    site.until_updated()
    assert site.js(look) == before and site.text().index("Job worse") < site.text().index("Job training")


@pytest.mark.parametrize("flags", ["", "--nodes 1 --store 127.0.0.1:29411"], ids=["alone", "hosting"])
def test_a_launchers_own_page_shows_how_its_job_has_ended(site, flags, tmp_path):
    wait = f"until [ -e {tmp_path}/go ]; do sleep 0.05; done"
    script = f"test $RANK = 1 && exec sleep 300; {wait}; {RAISE.format('KeyError: 1')}"
    launcher = site.launch(f"-n 2 --metrics 127.0.0.1:9091 {flags}", script)
    run("musterpoint", "probe", "127.0.0.1:9091")
    eventually(lambda: site.browser.get("http://127.0.0.1:9091/") or "2 running" in site.text())
    (tmp_path / "go").touch()
    finish(launcher, 1)
    eventually(lambda: "no longer updates" in site.text())
    assert all(text in site.text() for text in ["✕ failed", "KeyError: 1", "as they were last seen"])
    assert "running" not in site.text()
    site.check_layout("ended")


def test_with_etcd_every_launcher_has_the_page(site, tmp_path):
    client = "http://127.0.0.1:2379"
    etcd = f"etcd --data-dir {tmp_path} --listen-client-urls {client} --advertise-client-urls {client}"
    site.cleanup.enter_context(running("sh", "-c", f"exec {etcd} >/dev/null 2>&1"))
    site.start_job("training", "ValueError: the loss is nan", "key", "etcd://127.0.0.1", "--metrics 127.0.0.1:910{}")
    for node in range(3):
        run("musterpoint", "probe", f"127.0.0.1:910{node}")
        eventually(
            lambda node=node: site.browser.get(f"http://127.0.0.1:910{node}/") or "missing 1, 3 of 4" in site.text()
        )
        assert "the loss is nan" in site.text()

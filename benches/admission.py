"""Times a round of 4,000 nodes under the default admission and under an allow-list. See `benches/admission`."""

import argparse
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from interop.cluster import Cluster
from manual import write_table
from programs import line_with, port_of

NODES, PROCESSES = 4000, 4
LISTED = "env MUSTERPOINT_ALLOW=10.99.0.0/24"


def seconds(setting: str, is_one_host: bool) -> float:
    """From the start of the nodes until all are in their first round."""
    with ExitStack() as cleanup:
        cluster = Cluster(Path(cleanup.enter_context(tempfile.TemporaryDirectory())), cleanup)
        hosts = list(cluster.hosts.values())
        port = port_of(hosts[0].start(f"{setting} musterpoint serve --listen *:0"))
        # Its job has room for one more than `--size`.
        line = f"{setting} compare --nodes-of {hosts[0].ipv4}:{port} --count {NODES // PROCESSES} --size {NODES - 1}"
        processes = [hosts[0 if is_one_host else index].start(line) for index in range(PROCESSES)]
        for process in processes:
            line_with(process, "ready")
        began = time.monotonic()
        for process in processes:
            print(file=process.stdin, flush=True)
        for process in processes:
            line_with(process, f"round 0 of {NODES}")
        return time.monotonic() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=21, help="how many times each runs; the median counts")
    parser.add_argument("--write", type=Path, metavar="DOCS", help="put the table into this folder's performance.md")
    arguments = parser.parse_args()
    table = ["| Nodes are known | Allow-list ms | Default ms | Ratio | Range | Aim |", "|---" * 6 + "|"]
    for how, is_one_host in (("By their user, on one host", True), ("By the token, on four", False)):
        pairs = [(seconds(LISTED, is_one_host), seconds("env", is_one_host)) for _ in range(arguments.runs)]
        listed, default = (1000 * statistics.median(column) for column in zip(*pairs, strict=True))
        ratios = sorted(second / first for first, second in pairs)
        spread = f"{ratios[0]:.2f}–{ratios[-1]:.2f}"
        table.append(
            f"| {how} | {listed:.0f} | {default:.0f} | **{statistics.median(ratios):.2f}** | {spread} | 1.15 |"
        )
    print(*table, sep="\n")
    if arguments.write:
        write_table(arguments.write / "performance.md", "admission", table)


if __name__ == "__main__":
    main()

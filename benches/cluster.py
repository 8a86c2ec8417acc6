#!/usr/bin/env python3
"""Times loads and scans on workers that each have the same number of this machine's cores, on Linux."""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

COLUMNS = "l_quantity, l_extendedprice, l_discount, l_tax, l_returnflag, l_linestatus, l_shipdate"
FILTERED = (
    "SELECT sum(l_extendedprice * l_discount) FROM t WHERE l_shipdate >= DATE '1994-01-01' + {}"
    " AND l_shipdate < DATE '1995-01-01' AND l_discount BETWEEN 0.05 AND 0.07 AND l_quantity < 24"
)
GROUPED = (
    "SELECT l_returnflag, l_linestatus, sum(l_extendedprice * (1 - l_discount) * (1 + l_tax)), avg(l_quantity)"
    " FROM t WHERE l_shipdate <= DATE '1998-09-02' + {} GROUP BY 1, 2 ORDER BY 1, 2"
)
DECOMPOSE = "SELECT sum(host_bytes) FROM bwd_decompose('t') GROUP BY worker"


class Shell:
    def __init__(self, bwd: Path, folder: str, devices: str) -> None:
        self.bwd, self.folder, self.devices = bwd.resolve(), folder, devices

    def load(self, location: str) -> list[str]:
        create = f"CREATE EXTERNAL TABLE t STORED AS PARQUET LOCATION '{location}/'"
        return [f"SET bwd.devices = '{self.devices}'", create, DECOMPOSE]

    def run(self, *arguments: str) -> str:
        return subprocess.check_output([self.bwd, "--format", "csv", *arguments], cwd=self.folder, text=True)

    def write(self, location: str, scale: float, files: int) -> None:
        rows = f"SELECT {COLUMNS} FROM tpch('lineitem', {scale})"
        setting = f"SET datafusion.execution.minimum_parallel_output_files = {files}"
        self.run("-b", "1024", "-c", setting, f"COPY ({rows}) TO '{location}/' STORED AS PARQUET")

    def bench(self, urls: str, location: str, query: str, repeats: int) -> float:
        """The median time. Fails unless the first answer is stock's."""
        Path(self.folder, "suite.sql").write_text(";\n".join([*self.load(location), query.format("0 /* vary */")]))
        options = ["--repeats", str(repeats), "--stock-repeats", "0"]
        return float(json.loads(self.run("--workers", urls, "bench", "suite.sql", "--json", *options))["bwd_ms"])

    @contextmanager
    def worker(self, cores: list[int]) -> Iterator[str]:
        pinned = ["taskset", "--cpu-list", ",".join(map(str, cores))]
        command = [*pinned, str(self.bwd), "worker", "--listen", "127.0.0.1:0"]
        with subprocess.Popen(command, cwd=self.folder, stdout=subprocess.PIPE, text=True) as process:
            try:
                assert process.stdout
                yield process.stdout.readline().split()[-1]
            finally:
                process.kill()


class Cluster:
    """Workers that have loaded the large table, and the times of their queries so far."""

    def __init__(self, shell: Shell, urls: str) -> None:
        start = time.perf_counter()
        report = shell.run("-q", "--workers", urls, "-c", *shell.load("large"))
        self.load_ms = (time.perf_counter() - start) * 1e3
        self.shares = [int(line) for line in report.splitlines() if line.isdigit()]
        self.shell, self.urls = shell, urls
        self.filtered, self.grouped, self.tiny = list[int](), list[int](), list[float]()

    def run(self, *queries: str) -> str:
        return self.shell.run("--workers", self.urls, "-c", *self.shell.load("large"), *queries)

    def time_round(self) -> str:
        """Returns the answers. The shell times the large table, since `bwd bench` would run stock on it each time."""
        filtered, grouped = [*map(FILTERED.format, range(12))], [*map(GROUPED.format, range(2))]
        runs = re.findall(r"(?s)(.*?)Elapsed (\S+) seconds", self.run(*filtered, *grouped))[len(self.shell.load("")) :]
        times = [round(float(seconds) * 1e3) for _, seconds in runs]
        # The first run of each is not warm.
        self.filtered += times[1 : len(filtered)]
        self.grouped += times[len(filtered) + 1 :]
        self.tiny.append(self.shell.bench(self.urls, "tiny", FILTERED, 21))
        return "".join(answer for answer, _ in runs)

    def row(self) -> str:
        # The shell rounds to milliseconds.
        filtered, grouped = statistics.median_grouped(self.filtered), statistics.median(self.grouped)
        fixed, plan = statistics.median(self.tiny), self.run(f"EXPLAIN ANALYZE {FILTERED.format(0)}")
        moved = " and ".join(re.findall(r"(?:plan_bytes_sent|bytes_transferred)=\{0:([^}]*)", plan))
        largest = max(self.shares) / sum(self.shares)
        return f"{largest:.0%} | {self.load_ms:.0f} | {filtered:.1f} | {grouped:.0f} | {fixed:.2f} | {moved}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bwd", type=Path, default=Path("target/release/bwd"), help="the binary to run")
    parser.add_argument("--scale", type=float, default=30, help="TPC-H's scale factor")
    parser.add_argument("--workers", type=int, default=4, help="the most workers, among which the cores are divided")
    parser.add_argument("--devices", choices=["none", "auto"], default="none", help="auto makes all share the GPUs")
    parser.add_argument("--rounds", type=int, default=5, help="how often each cluster is timed")
    arguments = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))
    share = max(1, len(cores) // arguments.workers)

    print("| Workers | Cores each | Largest share | Load | Filtered sum | Grouped | Tiny table | Plans and rows |")
    print("| ---: | ---: | ---: | ---: | ---: | ---: | ---: | --- |")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        shell = Shell(arguments.bwd, folder, arguments.devices)
        shell.write("large", arguments.scale, 32)
        shell.write("tiny", 0.001, 4)
        # Half the cores leave some of the memory's bandwidth. The last shows what one process gains from all.
        shares = sorted({max(1, share // 2), share})
        clusters = {}
        for count, each in [*((count, each) for each in shares for count in (1, arguments.workers)), (1, len(cores))]:
            own = ([cores[(index * each + core) % len(cores)] for core in range(each)] for index in range(count))
            urls = ",".join(stack.enter_context(shell.worker(cores)) for cores in own)
            clusters[count, each] = Cluster(shell, urls)
        # They take turns, so that a slow moment of the machine does not fall on one of them alone.
        for _ in range(arguments.rounds):
            if len({cluster.time_round() for cluster in clusters.values()}) > 1:
                sys.exit("the clusters' answers differ")
        for (count, each), cluster in clusters.items():
            print(f"| {count} | {each} | {cluster.row()} |", flush=True)
        for query in (FILTERED, GROUPED):
            shell.bench(clusters[arguments.workers, share].urls, "large", query, 1)


if __name__ == "__main__":
    main()

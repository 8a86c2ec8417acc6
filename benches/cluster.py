#!/usr/bin/env python3
"""Times loads and scans on workers that each have the same number of this machine's cores, on Linux."""

import argparse
import json
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

COLUMNS = "l_quantity, l_extendedprice, l_discount, l_tax, l_returnflag, l_linestatus, l_shipdate"
FILTERED = (
    "SELECT sum(l_extendedprice * l_discount) FROM t WHERE l_shipdate >= DATE '1994-01-01' /* vary */"
    " AND l_shipdate < DATE '1995-01-01' AND l_discount BETWEEN 0.05 AND 0.07 AND l_quantity < 24"
)
GROUPED = (
    "SELECT l_returnflag, l_linestatus, sum(l_extendedprice * (1 - l_discount) * (1 + l_tax)), avg(l_quantity)"
    " FROM t WHERE l_shipdate <= DATE '1998-09-02' /* vary */ GROUP BY 1, 2"
)
DECOMPOSE = "SELECT sum(host_bytes) FROM bwd_decompose('t') GROUP BY worker"


class Shell:
    def __init__(self, bwd: Path, folder: str, devices: str) -> None:
        self.bwd, self.folder, self.devices = bwd.resolve(), folder, devices

    def load(self, location: str) -> list[str]:
        create = f"CREATE EXTERNAL TABLE t STORED AS PARQUET LOCATION '{location}/'"
        return [f"SET bwd.devices = '{self.devices}'", create, DECOMPOSE]

    def run(self, *arguments: str) -> str:
        return subprocess.check_output([self.bwd, "-q", "--format", "csv", *arguments], cwd=self.folder, text=True)

    def write(self, location: str, scale: float, files: int) -> None:
        rows = f"SELECT {COLUMNS} FROM tpch('lineitem', {scale})"
        setting = f"SET datafusion.execution.minimum_parallel_output_files = {files}"
        self.run("-b", "1024", "-c", setting, f"COPY ({rows}) TO '{location}/' STORED AS PARQUET")

    def medians(self, urls: str, location: str, queries: list[str], repeats: int) -> list[float]:
        Path(self.folder, "suite.sql").write_text(";\n".join([*self.load(location), *queries]))
        options = ["--repeats", str(repeats), "--stock-repeats", "0"]
        lines = self.run("--workers", urls, "bench", "suite.sql", "--json", *options).splitlines()
        return [json.loads(line)["bwd_ms"] for line in lines]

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


def measure(shell: Shell, urls: str) -> str:
    start = time.perf_counter()
    report = shell.run("--workers", urls, "-c", *shell.load("large"))
    load, shares = time.perf_counter() - start, [int(line) for line in report.splitlines() if line.isdigit()]
    filtered, grouped = shell.medians(urls, "large", [FILTERED, GROUPED], 21)
    [fixed] = shell.medians(urls, "tiny", [FILTERED], 99)
    plan = shell.run("--workers", urls, "-c", *shell.load("large"), f"EXPLAIN ANALYZE {FILTERED}")
    moved = " and ".join(re.findall(r"(?:plan_bytes_sent|bytes_transferred)=\{0:([^}]*)", plan))
    largest = max(shares) / sum(shares)
    return f"{largest:.0%} | {load * 1e3:.0f} | {filtered:.1f} | {grouped:.1f} | {fixed:.2f} | {moved}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bwd", type=Path, default=Path("target/release/bwd"), help="the binary to run")
    parser.add_argument("--scale", type=float, default=30, help="TPC-H's scale factor")
    parser.add_argument("--workers", type=int, default=4, help="the most workers, among which the cores are divided")
    parser.add_argument("--devices", choices=["none", "auto"], default="none", help="auto makes all share the GPUs")
    arguments = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))
    share = max(1, len(cores) // arguments.workers)

    print("| Workers | Cores each | Largest share | Load | Filtered sum | Grouped | Tiny table | Plans and rows |")
    print("| ---: | ---: | ---: | ---: | ---: | ---: | ---: | --- |")
    with tempfile.TemporaryDirectory() as folder:
        shell = Shell(arguments.bwd, folder, arguments.devices)
        shell.write("large", arguments.scale, 32)
        shell.write("tiny", 0.001, 4)
        # Half the cores leave some of the memory's bandwidth. The last shows what one process gains from all.
        shares = sorted({max(1, share // 2), share})
        for count, each in [*((count, each) for each in shares for count in (1, arguments.workers)), (1, len(cores))]:
            with ExitStack() as stack:
                own = ([cores[(index * each + core) % len(cores)] for core in range(each)] for index in range(count))
                urls = ",".join(stack.enter_context(shell.worker(cores)) for cores in own)
                print(f"| {count} | {each} | {measure(shell, urls)} |", flush=True)


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Measures what keeping a table current costs: loading Parquet, checking a file, and many small inserts.

Prints a Markdown table. The files go to the temporary folder.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import tempfile
from pathlib import Path

COLUMNS = (
    "l_orderkey, l_partkey, l_quantity, l_extendedprice, l_discount, l_tax, l_returnflag, l_linestatus, l_shipdate"
)
INSERTS = 10_000


class Bwd:
    def __init__(self, binary: str, folder: Path) -> None:
        self.binary = binary
        self.folder = folder

    def run(self, sql: str) -> tuple[str, int]:
        """The shell's output for a script, and its peak memory in bytes."""
        command = [self.binary, "-p", str(self.folder), "--format", "csv", "-c", sql]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"bwd failed on: {sql}")
        return output, usage.ru_maxrss * 1024

    def bench(self, sql: str, repeats: int) -> list[dict[str, float]]:
        (self.folder / "script.sql").write_text(sql)
        command = [self.binary, "-p", str(self.folder), "bench", "script.sql", "--json", "--repeats", str(repeats)]
        return [json.loads(line) for line in subprocess.check_output(command, text=True).splitlines()]


def report(what: str, value: str) -> None:
    print(f"| {what} | {value} |", flush=True)


def loading(bwd: Bwd, scale: float) -> None:
    bwd.run(f"COPY (SELECT {COLUMNS} FROM tpch('lineitem', {scale})) TO 'lineitem/' STORED AS PARQUET")
    table = "CREATE EXTERNAL TABLE t STORED AS PARQUET LOCATION 'lineitem/';"

    def last_statement(sql: str) -> tuple[float, str, int]:
        runs = [bwd.run(table + sql) for _ in range(3)]
        seconds = statistics.median(float(re.findall(r"Elapsed (\S+)", output)[-1]) for output, _ in runs)
        return seconds, runs[-1][0], max(peak for _, peak in runs)

    stock, _, _ = last_statement("CREATE TABLE m AS SELECT * FROM t")
    ours, output, peak = last_statement("SELECT sum(host_bytes) FROM bwd_decompose('t')")
    size = int(re.findall(r"^(\d+)$", output, re.MULTILINE)[0])
    report(f"Loading nine columns at scale factor {scale:g}", f"{ours:.2f} s; stock {stock:.2f} s")
    report("Peak memory of that load", f"{peak / 1e9:.2f} GB, for a table of {size / 1e9:.2f} GB")


def file_check(bwd: Bwd) -> None:
    on_file, in_memory = bwd.bench(
        """COPY (SELECT value AS v FROM range(1000)) TO 'small.parquet';
        CREATE EXTERNAL TABLE f STORED AS PARQUET LOCATION 'small.parquet';
        CREATE TABLE m AS SELECT * FROM f;
        SELECT * FROM bwd_decompose('f'); SELECT * FROM bwd_decompose('m');
        SELECT count(*) FROM f WHERE v > 1 /* vary */; SELECT count(*) FROM m WHERE v > 1 /* vary */;""",
        repeats=500,
    )
    report("Checking an unchanged local file", f"{on_file['bwd_ms'] - in_memory['bwd_ms']:.2f} ms")


def inserts(bwd: Bwd, rows: int) -> None:
    query = "SELECT count(*) FROM t WHERE a BETWEEN 123456 /* vary */ AND 7654321;"
    fresh, grown = bwd.bench(
        f"CREATE TABLE t AS SELECT value * 10368889 % 16777216 AS a FROM range({rows});"
        f"SELECT * FROM bwd_decompose('t'); {query}"
        + "".join(f"INSERT INTO t VALUES ({row * 1677});" for row in range(INSERTS))
        + query,
        repeats=41,
    )
    report(f"A count after {INSERTS:,} inserts", f"{grown['bwd_ms']:.2f} ms; before {fresh['bwd_ms']:.2f} ms")


def wide_table(bwd: Bwd, rows: int) -> None:
    numbers = ", ".join(f"value * {7919 + 2 * column} % 100000 AS n{column}" for column in range(8))
    text = "md5(CAST(value AS VARCHAR)) || ' ' || md5(CAST(-value AS VARCHAR)) AS note"
    key = "value * 10368889 % 16777216 AS a"
    bwd.run(f"COPY (SELECT {key}, {numbers}, {text} FROM range({rows})) TO 'wide/' STORED AS PARQUET")
    (result,) = bwd.bench(
        """CREATE EXTERNAL TABLE t STORED AS PARQUET LOCATION 'wide/'; SELECT * FROM bwd_decompose('t');
        SELECT n0, note FROM t WHERE a BETWEEN 5000000 /* vary */ AND 5000167 /* vary */;""",
        repeats=7,
    )
    report("Text of 0.001% of a wide table", f"{result['bwd_ms']:.1f} ms; stock {result['stock_ms']:.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bwd", default="target/release/bwd", help="the binary to run")
    parser.add_argument("--size", type=float, default=1.0, help="scales all tables")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bwd = Bwd(str(Path(arguments.bwd).resolve()), Path(folder))
        print("| Work | Result |\n| --- | --- |")
        loading(bwd, 30 * arguments.size)
        file_check(bwd)
        inserts(bwd, int(100_000_000 * arguments.size))
        wide_table(bwd, int(30_000_000 * arguments.size))


if __name__ == "__main__":
    main()

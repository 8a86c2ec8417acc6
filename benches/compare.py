#!/usr/bin/env python3
"""Runs SQL suites through `bwd bench`, and times DuckDB on the same rows and the same literals.

Needs the duckdb and pyarrow packages. Prints a Markdown table, and exits with 1 if any answer differs.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path
from typing import Any

import duckdb

Result = dict[str, Any]


def same_value(ours: str, theirs: object) -> bool:
    """DuckDB has other result types: an average of decimals is a double there, for one."""
    try:
        return math.isclose(float(ours), float(str(theirs)), rel_tol=1e-6, abs_tol=1e-4)
    except ValueError:
        text = "" if theirs is None else theirs.isoformat() if isinstance(theirs, datetime) else str(theirs)
        return ours == (text.lower() if isinstance(theirs, bool) else text)


class Peer:
    """DuckDB, holding in memory the tables that `bwd bench` exported."""

    def __init__(self) -> None:
        self.connection = duckdb.connect()
        self.connection.execute("SET enable_progress_bar = false")
        self.connection.execute("SET integer_division = true")
        self.folders: dict[str, str] = {}
        self.timed: dict[str, Result] = {}

    def load(self, tables: dict[str, str]) -> None:
        for name, folder in tables.items():
            if self.folders.get(name) != folder:
                quoted = '"' + name.replace('"', '""') + '"'
                statement = f"CREATE OR REPLACE TABLE {quoted} AS FROM read_parquet(?)"
                self.connection.execute(statement, [f"{folder}/*.parquet"])
                self.folders[name] = folder
                self.timed.clear()

    def time(self, result: Result) -> Result:
        peer = result["peer"]
        self.load(peer["tables"])
        if result["query"] not in self.timed:
            times, same = [], True
            for repeat, query in enumerate(peer["variants"]):
                start = time.perf_counter()
                answer = self.connection.sql(query).to_arrow_table()
                times.append((time.perf_counter() - start) * 1e3)
                if repeat == 0:
                    same = answer.num_rows == result["rows"]
                    if same and peer["only_row"]:
                        same = all(map(same_value, peer["only_row"], (column[0].as_py() for column in answer)))
            self.timed[result["query"]] = {"duckdb_ms": statistics.median(times[1:]), "duckdb_same": same}
        return self.timed[result["query"]]


def run_suite(bwd: str, suite: Path, repeats: int, stock_repeats: int | None) -> list[Result]:
    with tempfile.TemporaryDirectory() as folder:
        command = [bwd, "bench", str(suite), "--json", "--repeats", str(repeats), "--export", folder]
        command += [] if stock_repeats is None else ["--stock-repeats", str(stock_repeats)]
        lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False).stdout.splitlines()
        if not lines:
            sys.exit(f"bwd bench gave no result for {suite}")
        peer, results = Peer(), [json.loads(line) for line in lines]
        for result in results:
            result.update(peer.time(result), suite=suite.stem)
            del result["peer"]
        return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="+", type=Path)
    parser.add_argument("--bwd", default="target/release/bwd", help="the binary to run")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--stock-repeats", type=int, help="fewer for stock; with 0, its first run is its time")
    parser.add_argument("--record", type=Path, help="append one JSON line for each query to this file")
    arguments = parser.parse_args()

    print("| Query | bwd ms | First run ms | Stock ms | DuckDB ms | Against DuckDB | Same |")
    print("| --- | ---: | ---: | ---: | ---: | ---: | --- |")
    all_same = True
    for suite in arguments.suites:
        results = run_suite(arguments.bwd, suite, arguments.repeats, arguments.stock_repeats)
        for result in results:
            same = result["same"] and result["duckdb_same"]
            all_same &= same
            times = " | ".join(f"{result[key]:.2f}" for key in ("bwd_ms", "first_ms", "stock_ms", "duckdb_ms"))
            ratio = result["duckdb_ms"] / result["bwd_ms"]
            print(
                f"| {result['name'] or result['query']} | {times} | {ratio:.1f}x | {'yes' if same else 'NO'} |",
                flush=True,
            )
        if arguments.record:
            with arguments.record.open("a") as record:
                record.writelines(json.dumps({**result, "query": result["query"][:200]}) + "\n" for result in results)
    return 0 if all_same else 1


if __name__ == "__main__":
    sys.exit(main())

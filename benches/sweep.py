#!/usr/bin/env python3
"""Times every type, distribution, selectivity and kind of query beside stock, and prints the slowest against it."""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Iterator

# Each maps a number below 100,000 to a value, in order.
TYPES = {
    "int": "CAST({} AS INT)",
    "bigint": "{} * 92233720368547",
    "double": "sqrt({})",
    "decimal": "CAST({} / 100.0 AS DECIMAL(15, 2))",
    "date": "CAST(CAST({} / 20 AS INT) AS DATE)",
    "timestamp": "to_timestamp({} * 977)",
    "string": "concat('name ', 1000 + {} / 100)",
    "boolean": "({} >= 50000)",
}
RANDOM = "(value * 2654435761 % 100003 % 100000)"
SHARES = {"none": 0, "0.1%": 100, "10%": 10_000, "half": 50_000, "all": 100_001}


def tables(rows: int) -> Iterator[tuple[str, str, str]]:
    """Each table's name, the columns beside `v` and `g`, and the type of `k`."""
    for name, value in TYPES.items():
        yield name, f"{value.format(RANDOM)} AS k", value
    yield "sorted", f"value * 100000 / {rows} AS k", "{}"
    yield "skewed", f"CAST(power({RANDOM} / 1e5, 8) * 1e5 AS BIGINT) AS k", "{}"
    yield "nulls", f"nullif({RANDOM}, value % 4 * {RANDOM}) AS k", "{}"
    yield "100 columns", ", ".join([f"{RANDOM} AS k", *(f"value % {9 + n} AS c{n}" for n in range(97))]), "{}"


def statements(rows: int, devices: str, chosen: list[str] | None) -> Iterator[str]:
    yield f"SET bwd.devices = '{devices}'"
    for name, columns, value in (table for table in tables(rows) if not chosen or table[0] in chosen):
        count = rows // 10 if name == "100 columns" else rows
        yield f"CREATE TABLE t AS SELECT value % 977 AS v, value % 7 AS g, {columns} FROM range({count})"
        yield "SELECT * FROM bwd_decompose('t')"
        for share, bound in SHARES.items():
            where = f"FROM t WHERE k < {value.format(f'({bound} /* vary */)')}"
            queries = {
                "count": f"SELECT count(*) {where}",
                "sum": f"SELECT sum(v) {where}",
                "groups": f"SELECT g, sum(v), max(v) {where} GROUP BY g",
                "top 10": f"SELECT k {where} ORDER BY k DESC LIMIT 10",
                "rows": f"SELECT * {where}",
            }
            for kind, query in queries.items():
                yield f"-- {kind}, {share} kept, {name}, {count:,} rows\n{query}"
        yield "DROP TABLE t"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="+", type=int)
    parser.add_argument("--bwd", default="target/release/bwd", help="the binary to run")
    parser.add_argument("--devices", choices=["auto", "all", "none"], default="auto")
    parser.add_argument("--tables", nargs="+", choices=[name for name, _, _ in tables(1)], help="only these")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    for rows in arguments.rows:
        with tempfile.NamedTemporaryFile("w", suffix=".sql") as suite:
            print(";\n".join(statements(rows, arguments.devices, arguments.tables)), file=suite, flush=True)
            command = [arguments.bwd, "bench", suite.name, "--json", "--repeats", str(arguments.repeats)]
            output = subprocess.check_output(command)
        results = sorted(map(json.loads, output.splitlines()), key=lambda run: run["stock_ms"] / run["bwd_ms"])
        slower = [run for run in results if run["bwd_ms"] > max(1.1 * run["stock_ms"], run["stock_ms"] + 0.2)]
        middle = results[len(results) // 2]
        print(f"{rows:,} rows: the median is {middle['stock_ms'] / middle['bwd_ms']:.1f}x stock", end="; ")
        print(f"{len(slower)} of {len(results)} queries are slower by both 10% and 0.2 ms")
        for run in slower:
            print(f"{run['bwd_ms']:10.2f} against {run['stock_ms']:8.2f} ms  {run['name']}", flush=True)


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Times every type, distribution, selectivity and kind of query beside stock and DuckDB, and lists what loses to stock.

Needs what compare.py needs. Exits with 1 if any answer differs.
"""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Container, Iterator
from pathlib import Path

from compare import Result, run_suite

# Each maps a number below 100,000 to a value, in order.
TYPES = {
    "int": "CAST({0} AS INT)",
    "bigint": "({0} * 46116860184273 + {0} % 7)",
    "double": "sqrt({0})",
    "decimal": "CAST({0} / 100.0 AS DECIMAL(15, 2))",
    "date": "(DATE '1970-01-01' + CAST({0} / 20 AS INT))",
    "timestamp": "CAST(DATE '1970-01-01' + CAST({0} AS INT) AS TIMESTAMP)",
    "string": "concat('name ', 1000 + {0} / 100)",
    "50,000 strings": "concat('name ', 100000 + {0} / 2)",
    "boolean": "({0} >= 50000)",
}
RANDOM = "(value * 2654435761 % 100003 % 100000)"
SHARES = {"none": 0, "0.1%": 100, "10%": 10_000, "half": 50_000, "all": 100_001}
# Larger results would not fit in memory beside three engines' tables.
MAX_RESULT_VALUES = 320_000_000
# A query that seems to lose is timed again, this many times as often, since most such losses are noise.
SECOND_LOOK = 5


def tables(rows: int) -> Iterator[tuple[str, str, str]]:
    """Each table's name, the columns beside `v` and `g`, and the type of `k`."""
    for name, value in TYPES.items():
        yield name, f"{value.format(RANDOM)} AS k", value
    yield "sorted", f"value * 100000 / {rows} AS k", "{}"
    yield "skewed", f"CAST(power({RANDOM} / 1e5, 8) * 1e5 AS BIGINT) AS k", "{}"
    yield "nulls", f"nullif({RANDOM}, value % 4 * {RANDOM}) AS k", "{}"
    yield "100 columns", ", ".join([f"{RANDOM} AS k", *(f"value % {9 + n} AS c{n}" for n in range(97))]), "{}"


def queries(table: str, value: str, rows: int) -> Iterator[tuple[str, str]]:
    for share, bound in SHARES.items():
        where = f"FROM t WHERE k < {value.format(f'({bound} /* vary */)')}"
        yield f"count, {share} kept", f"SELECT count(*) {where}"
        yield f"sum, {share} kept", f"SELECT sum(v) {where}"
        yield f"groups, {share} kept", f"SELECT g, sum(v), max(v) {where} GROUP BY g"
        yield f"top 10, {share} kept", f"SELECT k {where} ORDER BY k DESC LIMIT 10"
        kept = (bound / 100_000) ** (1 / 8 if table == "skewed" else 1)
        if rows * kept * (100 if table == "100 columns" else 3) <= MAX_RESULT_VALUES:
            yield f"rows, {share} kept", f"SELECT * {where}"


def statements(rows: int, arguments: argparse.Namespace, only: Container[str] | None) -> Iterator[str]:
    for table, columns, value in tables(rows):
        count, timed = rows // 10 if table == "100 columns" else rows, list[str]()
        for devices in arguments.devices:
            named = [(f"{name}, {table}, devices {devices}", query) for name, query in queries(table, value, count)]
            chosen = [f"-- {name}\n{query}" for name, query in named if only is None or name in only]
            timed += [f"SET bwd.devices = '{devices}'", "SELECT * FROM bwd_decompose('t')", *chosen] if chosen else []
        if timed and table in arguments.tables:
            yield f"CREATE TABLE t AS SELECT value % 977 AS v, value % 7 AS g, {columns} FROM range({count})"
            yield from [*timed, "DROP TABLE t"]


def run(rows: int, arguments: argparse.Namespace, repeats: int, only: Container[str] | None = None) -> list[Result]:
    with tempfile.NamedTemporaryFile("w", suffix=".sql") as suite:
        print(";\n".join(statements(rows, arguments, only)), file=suite, flush=True)
        return run_suite(arguments.bwd, Path(suite.name), repeats, None)


def losses(results: list[Result]) -> list[Result]:
    """Those that are slower than stock by both 10% and 0.2 ms."""
    return [one for one in results if one["bwd_ms"] > max(1.1 * one["stock_ms"], one["stock_ms"] + 0.2)]


def median_gain(results: list[Result], peer: str, ours: str) -> str:
    return f"{statistics.median(result[peer] / result[ours] for result in results):.1f}x"


def main() -> int:
    names = [name for name, _, _ in tables(1)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="+", type=int)
    parser.add_argument("--bwd", default="target/release/bwd", help="the binary to run")
    parser.add_argument("--devices", nargs="+", choices=["auto", "all", "none"], default=["auto", "none"])
    parser.add_argument("--tables", nargs="+", choices=names, default=names)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--once", action="store_true", help="do not time again the queries that seem to lose")
    arguments = parser.parse_args()

    print("| Rows | Devices | Against stock | First runs | Against DuckDB | Slower than stock |")
    print("| ---: | --- | ---: | ---: | ---: | ---: |")
    all_same = True
    for rows in arguments.rows:
        results = run(rows, arguments, arguments.repeats)
        slower, again = losses(results), list[Result]()
        if slower and not arguments.once:
            again = run(rows, arguments, SECOND_LOOK * arguments.repeats, {loss["name"] for loss in slower})
            slower = losses(again)
        for devices in arguments.devices:
            own, lost = ([one for one in some if one["name"].endswith(f" {devices}")] for some in (results, slower))
            peers = [("stock_ms", "bwd_ms"), ("stock_first_ms", "first_ms"), ("duckdb_ms", "bwd_ms")]
            gains = " | ".join(median_gain(own, peer, ours) for peer, ours in peers)
            print(f"| {rows:,} | {devices} | {gains} | {len(lost)} of {len(own)} |", flush=True)
        for loss in slower:
            print(f"{loss['bwd_ms']:10.2f} against {loss['stock_ms']:8.2f} ms  {loss['name']}", file=sys.stderr)
        for result in results + again:
            if not (result["same"] and result["duckdb_same"]):
                print(f"the answers differ: {result['name']}", file=sys.stderr)
                all_same = False
    return 0 if all_same else 1


if __name__ == "__main__":
    sys.exit(main())

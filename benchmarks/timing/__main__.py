"""Times every feature through every interface, and with --write puts the tables in docs/benchmarks.md."""

import argparse
import re
import tempfile
from pathlib import Path

from benchmarks.machine import cpu_name
from benchmarks.timing import jobs, searches
from benchmarks.timing.catalogue import running_shop
from benchmarks.timing.race import table

PAGE = Path(__file__).parents[2] / "docs" / "benchmarks.md"
START, END = "<!-- timing -->", "<!-- /timing -->"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.timing", description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--write", action="store_true")
    choice.add_argument("--only", default="", metavar="PATTERN", help="of the rows' names")
    parser.add_argument("--seed", type=int, default=0, help="of the generated data")
    options = parser.parse_args()
    wanted = re.compile(options.only, re.IGNORECASE).search
    with tempfile.TemporaryDirectory() as folder, running_shop(Path(folder), options.seed) as shop:
        tables = [
            table(["Feature", "Peer", "Hits"], searches.INTERFACES, searches.rows(shop, wanted)),
            table(["Job", "Peer", "Size"], jobs.INTERFACES, jobs.rows(shop, wanted)),
        ]
    print(text := "\n\n".join([f"On {cpu_name()}, with seed {options.seed}.", *tables]))
    if options.write:
        before, _, rest = PAGE.read_text().partition(START)
        PAGE.write_text(f"{before}{START}\n{text}\n{END}{rest.partition(END)[2]}")


if __name__ == "__main__":
    main()

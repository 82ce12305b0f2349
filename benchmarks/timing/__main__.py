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
TABLES = {"searches": (searches, ["Feature", "Peer", "Hits"]), "jobs": (jobs, ["Job", "Peer", "Size"])}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.timing", description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--write", action="store_true")
    choice.add_argument("--only", default="", metavar="PATTERN", help="of the rows' names")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--seed", type=int, default=7, help="of the generated data")
    options = parser.parse_args()
    wanted = re.compile(options.only, re.IGNORECASE).search
    with tempfile.TemporaryDirectory() as folder, running_shop(Path(folder), options.seed) as shop:
        for name in options.tables:
            module, header = TABLES[name]
            text = f"{table(header, module.INTERFACES, module.rows(shop, wanted))}\n\nOn {cpu_name()}."
            print(text)
            if options.write:
                before, start, rest = PAGE.read_text().partition(f"<!-- {name} -->\n")
                PAGE.write_text(f"{before}{start}{text}\n{rest[rest.index('<!-- end -->') :]}")


if __name__ == "__main__":
    main()

"""Time `rerank judgments from-clicks` on a generated UBI log, and measure its peak memory.

    python -m benchmarks.click_loading [--events 5000000] [--hit-lists]

The log has the fields of the UBI data generator's, with UUIDs, 100,000 query texts of Zipf's frequencies, a
million documents and 200,000 users. A search has ten impression events and about one click; with --hit-lists
its query record lists the ten hits instead, so the same number of events holds ten times the searches.
Query records come on top of the events. The clock covers the whole command, on a file in the page cache.
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
import uuid
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from benchmarks.machine import cpu_name

N_TEXTS, N_DOCS, N_USERS, N_HITS = 100_000, 1_000_000, 200_000, 10


def write_log(path: Path, n_events: int, hit_lists: bool) -> None:
    draw, n_searches = random.Random(0), 0
    with path.open("w") as log:
        while n_events > 0:
            n_searches += 1
            text, user = int(N_TEXTS ** draw.random()), draw.randrange(N_USERS)
            order = sorted(range(N_HITS + 2), key=lambda rank: rank + draw.gauss(0, 1))[:N_HITS]
            hits = [f"B{(text * 7919 + rank * 104_729) % N_DOCS:09}" for rank in order]
            search = {
                "application": "shop",
                "query_id": str(uuid.UUID(int=draw.getrandbits(128))),
                "client_id": str(uuid.UUID(int=user)),
                "user_query": f"generated query number {text}",
                "timestamp": datetime.fromtimestamp(1.7e9 + n_searches, UTC).isoformat(
                    timespec="milliseconds"
                ),
            }
            print(json.dumps(search | ({"query_response_hit_ids": hits} if hit_lists else {})), file=log)
            events = [] if hit_lists else [("impression", at) for at in range(N_HITS)]
            events += [("click", at) for at in range(N_HITS) if draw.random() < 0.35 / (at + 1)]
            events += [("add_to_cart", at) for name, at in events if name == "click" and draw.random() < 0.1]
            shared = json.dumps(search | {"session_id": str(uuid.UUID(int=user + 1)), "message": None})[1:-1]
            for name, at in events[:n_events]:
                log.write(
                    f'{{"action_name": "{name}", {shared}, "event_attributes": {{"object": {{"object_id": '
                    f'"{hits[at]}", "object_id_field": "asin"}}, "position": {{"ordinal": {at}}}}}}}\n'
                )
            n_events -= len(events)


def run_from_clicks(log: Path, out: Path) -> dict[str, Any]:
    """Run the command as a user would, and return its summary."""
    rerank = Path(sys.executable).with_name("rerank")
    return json.loads(
        subprocess.check_output([rerank, "judgments", "from-clicks", log, "--out", out, "--json"])
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--events", type=int, default=5_000_000)
    parser.add_argument("--hit-lists", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        log, out = Path(scratch) / "ubi.ndjson", Path(scratch) / "judgments.csv"
        write_log(log, args.events, args.hit_lists)
        megabytes = log.stat().st_size / 1e6
        start = time.perf_counter()
        summary = run_from_clicks(log, out)
        seconds, usage = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
        print(f"{cpu_name()}, {os.cpu_count()} cores; {args.events:,} events, {megabytes:,.0f} MB")
    print("{n_read:,} records read, {n_used:,} used, {n_judgments:,} judgments".format_map(summary))
    peak = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    print(f"{seconds:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s of CPU, {peak:,.0f} MB at peak")


if __name__ == "__main__":
    main()

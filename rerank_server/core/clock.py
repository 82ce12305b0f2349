"""The wall clock, in the unit that requests and logs use."""

import time


def now_ms() -> int:
    return time.time_ns() // 10**6

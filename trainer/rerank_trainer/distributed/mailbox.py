"""Holds the newest state of a run, for its caller to read and for new workers to go on from.

Ray Train's own checkpoints would need storage that all nodes share.
"""


class Mailbox:
    def __init__(self, state: bytes) -> None:
        self._state, self._number = state, 0

    def put(self, state: bytes) -> None:
        self._state, self._number = state, self._number + 1

    def newer_than(self, number: int) -> tuple[int, bytes] | None:
        return (self._number, self._state) if self._number > number else None

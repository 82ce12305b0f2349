"""Team-draft interleaving (Radlinski, Kurup and Joachims, 2008)."""

import numpy as np

from rerank_server.core.jit import kernel


def team_draft(first: np.ndarray, second: np.ndarray, seed: int) -> tuple[np.ndarray, str]:
    """Return one order of two, and each rank's team: a, b, or - in the top that both orders share.

    In each round a coin says who picks first, and each team takes its best result that is still free.
    """
    order, teams = _draft(np.array([first, second], np.int64), seed)
    return order, teams.tobytes().decode()


@kernel
def _draft(orders: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    n = orders.shape[1]
    order, teams = np.zeros(n, np.int64), np.zeros(n, np.uint8)
    taken, next_of = np.zeros(n, np.uint8), np.zeros(2, np.int64)
    n_shared = team = 0
    while n_shared < n and orders[0, n_shared] == orders[1, n_shared]:
        n_shared += 1
    for rank in range(n):
        turn = max(rank - n_shared, 0)
        team = 1 - team if turn % 2 else (seed >> (turn // 2 % 63)) & 1
        while taken[orders[team, next_of[team]]]:
            next_of[team] += 1
        order[rank] = orders[team, next_of[team]]
        taken[order[rank]], teams[rank] = 1, ord("-") if rank < n_shared else ord("a") + team
    return order, teams

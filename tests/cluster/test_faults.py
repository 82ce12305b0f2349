"""One round of the fault benchmark."""

import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux runs several workers")


def test_no_fault_of_the_server_harms_a_search_or_an_acknowledged_event(opensearch, tmp_path):
    from benchmarks import faults

    tally = faults.run(opensearch.url, tmp_path, n_rounds=1)
    assert tally.harm == dict.fromkeys(tally.harm, 0)
    assert tally.outcomes().keys() >= {*tally.versions, "unavailable", "deadline_exceeded"}
    assert tally.acknowledged and tally.refused

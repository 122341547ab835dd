"""The null GPU fails a run that breaks a rule, even if the run hides the error."""

from pathlib import Path

import pytest

from null_gpu.machine import BrokenRule

PLANTED = Path(__file__).with_name("planted.py")
RULES = {
    "allocation_in_a_capture": "allocation in a capture",
    "wait_in_a_capture": "wait in a capture",
    "host_copy_in_a_capture": "host copy in a capture",
    "work_outside_the_capture": "work outside the capture",
    "stale_address": "stale address",
    "host_pointer": "host pointer",
    "pointer_to_another_gpu": "pointer to another GPU",
    "bad_grid": "bad grid",
    "unknown_call": "unknown call",
    "collectives_out_of_order": "collectives out of order",
    "groups_out_of_order": "collectives out of order",
    "replay_on_one_rank": "collectives out of order",
    "message_of_another_size": "sends and receives differ",
    "registered_graph_buffer": "NCCL registers an expandable segment",
    "context_on_another_ranks_gpu": "two contexts on a GPU",
}


@pytest.mark.parametrize("fault", RULES)
def test_a_planted_fault_fails_the_run(machine, fault):
    with pytest.raises(BrokenRule, match=f"^{RULES[fault]}"):
        machine("H100", 2).python(f"{PLANTED} {fault}")


@pytest.mark.parametrize(("name", "ranks"), [("nothing", 1), ("nothing_on_two_ranks", 2)])
def test_the_same_work_passes_with_no_fault(machine, name, ranks):
    assert machine("H100", 2).python(f"{PLANTED} {name}").log.count("replay") == ranks

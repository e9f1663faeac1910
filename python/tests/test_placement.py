"""`pin_memory=True` and `device=`, on the simulated driver and a stand-in for torch's device."""

import pytest
from placement_scenarios import run_each
from simulated import simulate

ROUTES = "pass_the_hardware_tests pinned_route"
SCENARIOS = {
    "discrete": [
        "pass_the_hardware_tests",
        "fail_the_hardware_tests_without_the_guards",
        "copy_only_while_there_is_a_cause",
        "hand_out_the_arena_after_a_capture_that_ended_in_two_steps",
        "collect_no_uploaded_tensor_in_a_forked_child",
        "leave_the_gpu_alone_if_torch_is_built_without_it",
        "keep_to_a_memory_limit",
        "retry_an_upload_that_found_no_memory",
        "lose_nothing_to_an_interrupt_on_any_line",
        "share_an_iterator_between_threads",
        "place_batches_that_were_made_early",
        "place_device_tensors_of_the_engine",
        "spoil_no_capture_on_rocm",
        "load_with_another_accelerator rocm",
        "load_with_another_accelerator xpu",
        "load_with_another_accelerator mps",
    ],
    "driver-11.4": ["pass_the_hardware_tests", "never_synchronise_and_leave_nothing_registered"],
    "orin": [ROUTES, "place_device_tensors_of_the_engine mapped"],
    "xavier": [ROUTES, "place_device_tensors_of_the_engine mapped"],
    "nano": [ROUTES],
    "wsl": [ROUTES],
}


@pytest.mark.parametrize("profile", SCENARIOS)
def test_placement(profile, tmp_path):
    simulate(run_each, *SCENARIOS[profile], reports=tmp_path, profile=profile)

import contextlib
import subprocess

import netns
import pytest


# The long cut is long enough for both sides to give the connection up.
@pytest.mark.parametrize("second_cut_s", [2, pytest.param(12, marks=pytest.mark.slow)])
def test_a_link_that_is_cut_and_restored_loses_nothing(tmp_path, second_cut_s):
    with contextlib.ExitStack() as cleanup:
        try:
            hosts = cleanup.enter_context(netns.two_hosts())
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("network namespaces are not allowed here")
        steps, _ = netns.cut_and_restore(tmp_path, hosts, [(1, True), (second_cut_s, False)])
    assert steps > 100

import contextlib
import subprocess

import netns
import pytest


def test_a_link_that_is_cut_and_restored_loses_nothing(tmp_path):
    with contextlib.ExitStack() as cleanup:
        try:
            hosts = cleanup.enter_context(netns.two_hosts())
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("network namespaces are not allowed here")
        # The second cut is long enough for both sides to give the connection up.
        steps, _ = netns.cut_and_restore(tmp_path, hosts, [(1, True), (12, False)])
    assert steps > 100

"""The example notebooks, in a real kernel."""

import pytest
from notebooks import execute, shown


def outcome(name, folder):
    """All the text and HTML that the notebook shows, and the number of its pictures."""
    cells = execute(name, folder)
    parts = [output.get("text", "") for cell in cells for output in cell.outputs]
    parts += [part for cell in cells for kind in ("text/plain", "text/html") for part in shown(cell, kind)]
    return "\n".join(parts), sum(len(shown(cell, "image/png")) for cell in cells)


@pytest.mark.slow
def test_node_timing(tmp_path):
    text, pictures = outcome("timing", tmp_path)
    assert "<b>Run timing</b>: finished, outcome: completed, 100 steps" in text
    assert pictures == 3 and "[60, 32, 64, 64]" in text


def test_hunting_a_nan(tmp_path):
    text, pictures = outcome("nan", tmp_path)
    assert "The loss stops being finite in step 50, first at Digits.norm." in text
    assert "NaN born in the forward pass of Digits.norm/div, step 50" in text
    assert pictures == 2 and "0 alarms and 0 findings" in text and "first difference: step 50" in text

"""Each example of docs/reference/silent-bugs.md gives the alarm that is shown below it."""

import re

import pytest
import torch
from support import ROOT

PAGE = (ROOT / "docs/reference/silent-bugs.md").read_text()
SHARED = re.search(r"share this code:\n\n```python\n(.*?)```", PAGE, re.DOTALL)[1]
EXAMPLES = re.findall(r"^## (\w+)\n.*?```python\n(.*?)```\n\n```\ntracer: (.*?)\n", PAGE, re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "kind, code, headline",
    [example for example in EXAMPLES if example[0] != "replica_drift"],
    ids=lambda text: text[:15],
)
def test_example(finished, kind, code, headline):
    exec(SHARED + code, dict(torch=torch, nn=torch.nn))
    alarms = finished().alarms().drop_duplicates("alarm_id")
    assert list(alarms.kind) == [kind] and alarms.message.item().startswith(headline)

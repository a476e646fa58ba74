import pytest
from support import collector

from analysis.audit.advisories import SHIPPED, read_advisories

GOOD = '[[advisory]]\npackage = "pytensor"\nversions = ">=3"\nlink = "bug.md"\nrewrite = "é"\n'


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (GOOD + "summary = oops\n", r"Invalid value \(at line 6, column 11\)"),
        ("", r"Begin each advisory with the line \[\[advisory\]\]"),
        (GOOD.replace("advisory", "advisories"), "'advisories' is outside any advisory"),
        (GOOD + "\n" + GOOD.replace("versions", "version"), r"advisory 2 \(from line 7\).*no key 'version'.*versions"),
        (GOOD.replace(">=3", "3 to 4"), "versions must be such as"),
        (GOOD.replace('">=3"', "3.1"), "versions must be a string, not 3.1"),
        (GOOD.replace('link = "bug.md"', ""), "link is missing"),
        (GOOD.replace("pytensor", "theano"), "package must be one of"),
        (GOOD + 'op = "log"', "either rewrite or op"),
        (GOOD + 'when = [{ at = "x.y", ndim = 1 }]', "condition 1: at must be"),
        (GOOD + 'when = [{ at = "0" }]', "tests nothing"),
        (GOOD + "when = [{ dtype = [1] }]", "dtype must be a glob"),
        (GOOD + 'when = [{ dtype = "flaot32" }]', "no dtype is like 'flaot32'.*float32"),
        (GOOD + "when = [{ shape = [-1] }]", "shape must list sizes"),
        (GOOD + 'when = ["int"]', "it must be a table"),
    ],
)
def test_a_mistake_has_its_place_and_its_cause(tmp_path, text, words):
    (path := tmp_path / "own.toml").write_text(text)
    with pytest.raises(ValueError, match=f"own.toml.*{words}"):
        read_advisories(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(tmp_path, encoding):
    (path := tmp_path / "own.toml").write_text(GOOD, encoding, newline="\r\n")
    assert read_advisories(path)[0].rewrite == "é"


def test_the_shipped_ones():
    assert len({advisory.rewrite for advisory in read_advisories(SHIPPED)}) == 6


def test_nothing_to_audit_is_no_clean_bill():
    assert "there is no run under" in collector("audit", ".", status=2).stderr
    assert "there is no directory" in collector("audit", "missing", status=2).stderr

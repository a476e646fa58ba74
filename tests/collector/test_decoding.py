"""Whatever comes, the decoder gives a sound table or a refusal."""

import contextlib
import math

import pytest
from fuzz import examples, judge
from hypothesis import given
from hypothesis import strategies as st

from collector.decoding import MAX_BATCH_ROWS, decode_batch, decode_header
from collector.refusals import Refusal
from tracer.protocol import messages
from tracer.protocol.tables import PHASES, TABLES, TIMING

EXAMPLES = examples()
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)


def test_the_examples_are_taken():
    assert all(map(judge, EXAMPLES))


@given(st.sampled_from(EXAMPLES), st.data())
def test_changed_bytes(frames, data):
    frames = [bytearray(frame) for frame in frames]
    frame = data.draw(st.sampled_from([frame for frame in frames if frame]))
    at = data.draw(st.integers(0, len(frame) - 1))
    frame[at : at + data.draw(st.integers(0, 8))] = data.draw(st.binary(max_size=8))
    judge(frames)


def test_each_truncation_is_refused_unless_whole_rows_are_left():
    for frames in EXAMPLES:
        for index, frame in enumerate(frames):
            for size in range(len(frame)):
                has_whole_rows = index == 2 and size == 0 and frames[1] == b'["node"]'
                assert judge([*frames[:index], frame[:size], *frames[index + 1 :]]) == has_whole_rows


@given(st.sampled_from(EXAMPLES), st.data())
def test_any_json_in_any_field_of_a_header(frames, data):
    header = decode_header(memoryview(frames[0]))
    header[data.draw(st.sampled_from(sorted(header)))] = data.draw(JSON)
    judge([messages.encode(header), *frames[1:]])


@given(st.sampled_from([table for table in TABLES.values() if not table.packed]), st.data())
def test_any_json_in_any_column(table, data):
    rows = data.draw(st.lists(st.dictionaries(st.sampled_from(list(table.columns)), JSON, max_size=2), max_size=3))
    with contextlib.suppress(Refusal):
        decoded = decode_batch(table.name, 0, [memoryview(messages.encode(rows)), memoryview(b"")])
        decoded.validate(full=True)
        assert len(decoded) == len(rows)


@given(st.lists(st.tuples(st.text(), st.sampled_from([0, 1]), st.integers(-(2**63), 2**63 - 1)), max_size=5))
def test_packed_rows_come_out_as_they_went_in(rows):
    data = b"".join(TIMING.pack(7, 0, index, phase, 0, time, 0) for index, (_, phase, time) in enumerate(rows))
    table = decode_batch("timings", 3, [memoryview(messages.encode([row[0] for row in rows])), memoryview(data)])
    found = [(row["node"], PHASES.index(row["phase"]), row["total_ns"], row["rank"]) for row in table.to_pylist()]
    assert found == [(*row, 3) for row in rows]


def test_nan_stays_nan():
    assert math.isnan(decode_batch("steps", 0, [memoryview(b'[{"loss":NaN}]'), memoryview(b"")])["loss"][0].as_py())


@pytest.mark.parametrize(
    ("table", "meta", "data"),
    [
        ("timings", b'["a"]', TIMING.pack(0, 0, 1, 0, 0, 0, 0)),
        ("timings", b'["a"]', TIMING.pack(0, 0, -1, 0, 0, 0, 0)),
        ("timings", b'["a"]', TIMING.pack(0, 0, 0, 2, 0, 0, 0)),
        ("timings", b'["\\ud800"]', TIMING.pack(0, 0, 0, 0, 0, 0, 0)),
        ("timings", b'["%s"]' % (b"a" * (1 << 20)), TIMING.pack(0, 0, 0, 0, 0, 0, 0) * 100),
        ("tensors", b'[{"size_bytes":5},{"size_bytes":-1}]', b"1234"),
        ("steps", b"[" * 100_000, b""),
        ("steps", b"[%s{}]" % (b"{}," * MAX_BATCH_ROWS), b""),
        ("steps", b'[{"step":%s}]' % (b"9" * 5000), b""),
        ("runs", b'[{"state":"live","time_ns":1,"format_version":99}]', b""),
    ],
    ids=range(10),
)
def test_small_messages_that_would_do_great_harm(table, meta, data):
    with pytest.raises(Refusal):
        decode_batch(table, 0, [memoryview(meta), memoryview(data)])

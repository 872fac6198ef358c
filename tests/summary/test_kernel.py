"""The compiled loops against their plain counterparts."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.compat.proto.event_pb2 import Event

from glassrun.records._kernel import kernel
from glassrun.summary import _plain
from glassrun.summary._histograms import default_edges

compiled = pytest.importorskip("glassrun.summary._events")
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
int64s = st.integers(-(2**63), 2**63 - 1)
tags = st.sampled_from(["", "a", "é", "x" * 119, "x" * 200])


@seeded
@given(st.lists(st.tuples(st.floats(), int64s, tags.map(str.encode), st.floats() | st.binary())))
def test_events_encode_to_the_same_bytes(events):
    events.append((1.0, 1, b"late", lambda: 2.0))
    assert compiled.encode_events(events) == _plain.encode_events(events)


def tensors(dtype):
    layout, field = _plain._ELEMENTS.get(dtype, ("u1", "int_val"))
    if field in ("float_val", "double_val"):
        elements = st.floats(width=32)
    elif field == "bool_val":
        elements = st.booleans()
    else:
        elements = st.integers(int(np.iinfo(layout).min), int(np.iinfo(layout).max))
    width = np.dtype(layout).itemsize
    shapes = st.lists(st.sampled_from([{"size": 1}, {"size": 1}, {"size": 2}, {}]), max_size=2)
    optional = {
        field: st.lists(elements, max_size=2),
        "tensor_content": st.binary(min_size=width, max_size=width + 1),
        "tensor_shape": st.fixed_dictionaries({"dim": shapes}),
    }
    return st.fixed_dictionaries({"dtype": st.just(dtype)}, optional=optional)


plugins = st.sampled_from(["", "scalars", "scalarz"]).map(
    lambda name: {"plugin_data": {"plugin_name": name}}
)
names = {"tag": tags, "node_name": tags, "metadata": plugins}
values = st.one_of(
    st.fixed_dictionaries({"simple_value": st.floats(width=32)}, optional=names),
    st.fixed_dictionaries(
        {"tensor": st.sampled_from([*_plain._ELEMENTS, 7, 22]).flatmap(tensors)}, optional=names
    ),
    st.just({"tag": "a", "image": {"encoded_image_string": bytes(2000)}}),
)
contents = st.one_of(
    st.lists(values, max_size=4).map(lambda some: {"summary": {"value": some}}),
    st.integers(0, 2).map(lambda status: {"session_log": {"status": status}}),
)


def scan(codec, data):
    numbers = {}
    rows = np.frombuffer(codec.scan_scalars(data, numbers), _plain.ROW)
    return numbers, repr(rows.tolist())  # As text, NaN equals NaN.


@seeded
@given(st.lists(st.tuples(int64s, st.floats(), contents), max_size=6), st.integers(0, 30))
def test_scans_find_the_same_rows(events, cut):
    records = [
        Event(step=step, wall_time=time, **rest).SerializeToString() for step, time, rest in events
    ]
    data = kernel.frame(records)[: -cut or None]
    assert scan(compiled, data) == scan(_plain, data)


def test_a_scan_stays_within_records_that_are_mangled_but_pass_their_checksums():
    random = np.random.default_rng(0)
    tensor = {"dtype": 1, "tensor_shape": {"dim": [{"size": 1}]}, "float_val": [1]}
    value = {"tag": "a", "tensor": tensor, "metadata": {"plugin_data": {"plugin_name": "scalars"}}}
    record = Event(step=1, summary={"value": [value]}).SerializeToString()
    records = []
    for _ in range(20_000):
        mangled = bytearray(record)
        mangled[random.integers(len(record))] = random.integers(256)
        records += [bytes(mangled), _plain.encode_events([(0.0, -1, b"whole", 2.0)])[12:-4]]
    numbers = {}
    rows = np.frombuffer(compiled.scan_scalars(kernel.frame(records), numbers), _plain.ROW)
    assert rows["value"][rows["tag"] == numbers[b"whole"]].tolist() == [2] * 20_000


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_binning_agrees_on_any_bits_and_at_every_edge(dtype):
    random, edges = np.random.default_rng(0), default_edges()[1:-1]
    near, tiny = edges.astype(dtype), np.finfo(dtype).smallest_subnormal
    cases = [
        np.frombuffer(random.bytes(400_000), dtype),
        np.concatenate(
            [near, np.nextafter(near, dtype(np.inf)), np.nextafter(near, dtype(-np.inf))]
        ),
        np.array([0.0, -0.0, tiny, -tiny, np.inf, -np.inf, np.nan], dtype),
        np.repeat(np.array([-0.0, 3, np.nan], dtype), 7001),
        np.where(np.arange(3_200_000) % 5000 == 99, -np.nan, 1).astype(dtype),  # Several runs
        np.arange(-40, 40, dtype=dtype).clip(0),  # It only begins as if all were equal.
        *(random.standard_normal(size).astype(dtype) for size in (0, 1, 11, 13, 3072, 50_001)),
    ]
    fast, plain = compiled.Binner(edges, dtype), _plain.Binner(edges, dtype)
    for number, values in enumerate(cases):
        (counts, statistics), (expected_counts, expected) = fast.count(values), plain.count(values)
        np.testing.assert_array_equal(counts, expected_counts)
        assert statistics[:3] == expected[:3]
        if number > 1:  # The first two cancel or overflow, so their sums depend on the order.
            assert statistics[3:] == pytest.approx(expected[3:])

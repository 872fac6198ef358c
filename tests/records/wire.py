"""Records assembled byte by byte, in all the ways that protobuf allows. The fuzzer uses it too."""

import struct

import numpy as np

from glassrun.records import _fallback
from glassrun.records._column import MalformedError, starts_of

NAMES = [b"a", b"ab", b"", "é".encode(), b"image/encoded", *(b"n%d" % n for n in range(40))]


def varint(value):
    return _fallback.pack_varints(np.array([value], np.int64))


def field(number, body):
    return varint(number << 3 | 2) + varint(len(body)) + body


def entry(name, value):
    return field(1, field(1, name) + field(2, value))


def ints(*values):
    return field(3, field(1, b"".join(map(varint, values))))


def _unknown(rng):
    number = rng.choice([4, 15, 300]) << 3
    return rng.choice(
        [
            varint(number) + varint(-1),
            varint(number | 1) + bytes(8),
            varint(number | 5) + bytes(4),
            field(number >> 3, rng.randbytes(3)),
            varint(number | 3) + field(1, b"\xff") + varint(number | 4),
            b"\x10\x01",  # a known number with another wire type
        ]
    )


def _message(rng, parts):
    parts = [*parts, *(_unknown(rng) for _ in range(rng.random() < 0.15))]
    rng.shuffle(parts)
    return b"".join(parts)


def _some(rng, make):
    return [make() for _ in range(rng.choice([0, 1, 1, 1, 1, 2, 3]))]


def _values(rng, kind):
    count = rng.randrange(4)
    if kind == 1:
        return field(1, rng.randbytes(count) + b"\0" * rng.randrange(2))
    if kind == 2:
        floats = [struct.pack("<f", rng.choice([rng.gauss(), np.inf, -0.0])) for _ in range(count)]
        packed, tag = floats, b"\x0d"
    else:
        numbers = [0, -1, 2**63 - 1, -(2**63), rng.getrandbits(rng.randrange(1, 63))]
        packed, tag = [varint(rng.choice(numbers)) for _ in range(count)], b"\x08"
    if rng.random() < 0.7:
        return field(1, b"".join(packed))
    return b"".join(tag + value for value in packed)


def _feature(rng):
    kinds = _some(rng, lambda: rng.randint(1, 3))
    lists = [field(k, _message(rng, _some(rng, lambda k=k: _values(rng, k)))) for k in kinds]
    return _message(rng, lists)


def _steps(rng):
    return _message(rng, [field(1, _feature(rng)) for _ in range(rng.randrange(4))])


def _map(rng, value):
    def one():
        keys = _some(rng, lambda: field(1, rng.choice(NAMES[: rng.choice([3, len(NAMES)])])))
        return field(1, _message(rng, keys + _some(rng, lambda: field(2, value(rng)))))

    return _message(rng, [one() for _ in range(rng.randrange(5))])


def random_record(rng):
    context = _some(rng, lambda: field(1, _map(rng, _feature)))
    return _message(rng, context + _some(rng, lambda: field(2, _map(rng, _steps))))


def mutate(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.randrange(len(data) + 1)
        huge = varint(rng.choice([-1, 2**31, 2**32, 2**62]))
        new = rng.choice([b"", rng.randbytes(1), rng.randbytes(1), huge, b"\x0b" * 120, b"\x80"])
        data[at : at + rng.choice([0, 1, 1, 1, 4, len(data)])] = new
    return bytes(data)


def parsed(kernel, framed, payloads, names=None):
    """A kernel's columns as plain values that compare, or the row that it refuses."""
    bounds = starts_of(np.array([len(payload) + 16 for payload in payloads], np.int64))
    try:
        sections = kernel.parse(framed, bounds, names)
    except MalformedError as error:
        return error.args[0]

    def plain(value):
        if isinstance(value, tuple):
            return [plain(item) for item in value]
        return repr(value.tolist()) if isinstance(value, np.ndarray) else value

    return [{name: plain(column) for name, column in each.items()} for each in sections]

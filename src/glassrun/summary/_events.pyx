# cython: boundscheck=False, wraparound=False, initializedcheck=False, cdivision=True
"""The hot loops of event files. `summary/_plain.py` gives the same results, and describes them."""

from libc.math cimport INFINITY, NAN, isfinite, ldexp
from libc.stdint cimport int8_t, int16_t, int32_t
from libc.stdlib cimport free, realloc
from libc.string cimport memcmp, memcpy, memset

import numpy as np

include "_wire.pxi"
include "_binning.pxi"
include "_scalars.pxi"


cdef inline int varint_size(uint64_t value) noexcept nogil:
    cdef int size = 1
    while value > 127:
        value >>= 7
        size += 1
    return size


cdef inline uint8_t* put_key(uint8_t* out, uint8_t key, uint64_t value) noexcept nogil:
    """A one-byte field key, then a varint."""
    out[0] = key
    while value > 127:
        out += 1
        out[0] = value & 127 | 128
        value >>= 7
    out[1] = <uint8_t>value
    return out + 2


cdef inline uint8_t* put_bytes(uint8_t* out, const void* source, size_t size) noexcept nogil:
    memcpy(out, source, size)
    return out + size


cdef inline uint8_t* put_scalar(uint8_t* out, bytes tag, float number) noexcept:
    cdef uint64_t size = 5 + (1 + varint_size(len(tag)) + len(tag) if tag else 0)
    out = put_key(out, 0x2A, 1 + varint_size(size) + size)  # Event.summary
    out = put_key(out, 0x0A, size)  # Summary.value
    if tag:
        out = put_bytes(put_key(out, 0x0A, len(tag)), <char*>tag, len(tag))
    out[0] = 0x15  # Value.simple_value
    return put_bytes(out + 1, &number, 4)


def encode_events(list events):
    cdef double wall_time
    cdef int64_t step
    cdef bytes tag
    cdef uint64_t length
    cdef uint32_t crc
    cdef Py_ssize_t size = 0, needed
    cdef uint8_t* record
    cdef uint8_t* out
    cdef bytearray framed = bytearray(64 * len(events))
    for wall_time, step, tag, content in events:
        if callable(content):
            content = content()
        needed = size + 80 + (len(tag) if isinstance(content, float) else len(<bytes?>content))
        if needed > len(framed):
            framed += bytes(needed)
        record = <uint8_t*><char*>framed + size
        record[HEADER] = 0x09  # Event.wall_time
        out = put_bytes(record + HEADER + 1, &wall_time, 8)
        if step:
            out = put_key(out, 0x10, <uint64_t>step)
        if isinstance(content, float):
            out = put_scalar(out, tag, <float><double>content)
        else:
            out = put_bytes(out, <char*><bytes>content, len(<bytes>content))
        length = out - record - HEADER
        memcpy(record, &length, 8)
        crc = masked_crc32c(record, 8)
        memcpy(record + 8, &crc, 4)
        crc = masked_crc32c(record + HEADER, length)
        memcpy(out, &crc, 4)
        size += length + FRAMING
    return (<char*>framed)[:size]

# cython: boundscheck=False, wraparound=False, initializedcheck=False, cdivision=True
"""The hot loops of event files. `summary/_plain.py` gives the same results, and describes them."""

from cpython.bytes cimport PyBytes_AsStringAndSize
from cpython.float cimport PyFloat_AsDouble, PyFloat_CheckExact
from cpython.long cimport PyLong_AsLongLong
from cpython.tuple cimport PyTuple_GetItem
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


cdef inline uint8_t* put_scalar(uint8_t* out, char* tag, size_t length, float number) noexcept:
    cdef uint64_t size = 5 + (1 + varint_size(length) + length if length else 0)
    out = put_key(out, 0x2A, 1 + varint_size(size) + size)  # Event.summary
    out = put_key(out, 0x0A, size)  # Summary.value
    if length:
        out = put_bytes(put_key(out, 0x0A, length), tag, length)
    out[0] = 0x15  # Value.simple_value
    return put_bytes(out + 1, &number, 4)


def encode_events(list events):
    cdef double wall_time
    cdef int64_t step
    cdef bint scalar
    cdef char* text  # a scalar's tag, or any other event's content
    cdef uint64_t length
    cdef uint32_t crc
    cdef Py_ssize_t size = 0, text_size, needed, capacity = 64 * len(events)
    cdef uint8_t* record
    cdef uint8_t* out
    cdef bytearray framed = bytearray(capacity)
    cdef char* start = framed
    # Under the stable ABI each look at an object is a call, so there are as few as will do.
    for event in events:
        wall_time = PyFloat_AsDouble(<object>PyTuple_GetItem(event, 0))
        step = PyLong_AsLongLong(<object>PyTuple_GetItem(event, 1))
        content = <object>PyTuple_GetItem(event, 3)
        if not PyFloat_CheckExact(content) and callable(content):
            content = content()
        scalar = isinstance(content, float)
        source = <object>PyTuple_GetItem(event, 2) if scalar else content
        PyBytes_AsStringAndSize(source, &text, &text_size)
        needed = size + 80 + text_size
        if needed > capacity:
            framed += bytes(needed)
            start, capacity = framed, capacity + needed
        record = <uint8_t*>start + size
        record[HEADER] = 0x09  # Event.wall_time
        out = put_bytes(record + HEADER + 1, &wall_time, 8)
        if step:
            out = put_key(out, 0x10, <uint64_t>step)
        if scalar:
            out = put_scalar(out, text, text_size, <float>PyFloat_AsDouble(content))
        else:
            out = put_bytes(out, text, text_size)
        length = out - record - HEADER
        memcpy(record, &length, 8)
        crc = masked_crc32c(record, 8)
        memcpy(record + 8, &crc, 4)
        crc = masked_crc32c(record + HEADER, length)
        memcpy(out, &crc, 4)
        size += length + FRAMING
    return start[:size]

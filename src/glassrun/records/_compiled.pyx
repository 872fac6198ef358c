# cython: boundscheck=False, wraparound=False, initializedcheck=False, cdivision=True
"""The hot loops. `_fallback.py` gives the same results, and says what each function does."""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_AsString, PyBytes_FromStringAndSize
from libc.stdint cimport uintptr_t
from libc.stdlib cimport free, realloc
from libc.string cimport memcmp, memcpy, memset

import math

import numpy as np

from glassrun.records._column import Column, MalformedError

# Left to itself the compiler makes calls of the parser's small functions, at twice the time.
cdef extern from *:
    """
    #ifdef __GNUC__
    #undef CYTHON_INLINE
    #define CYTHON_INLINE inline __attribute__((always_inline))
    #endif
    """

include "_wire.pxi"

cdef extern from "_platform.h" nogil:
    Py_ssize_t read_at(int descriptor, void* out, size_t size, int64_t offset)
    void will_need(int descriptor, int64_t offset, int64_t size)

cdef extern from "_mapping.h" nogil:
    ctypedef struct Piece:
        const uint8_t* start
        size_t size
    const uint8_t* map_file(int descriptor, size_t size)
    void unmap_file(const uint8_t* at, size_t size)
    void copy_pieces(const Piece* pieces, size_t count, uint8_t* out)
    void guard_enter()
    void guard_leave()
    bint guarded_copy(const Piece* pieces, size_t count, uint8_t* out)

include "_parser.pxi"


def masked_crc(const uint8_t[::1] data):
    return masked_crc32c(&data[0], data.shape[0])


def frame(list payloads):
    cdef bytes payload
    cdef uint64_t length = 0
    cdef uint32_t crc
    for payload in payloads:
        length += len(payload) + FRAMING
    framed = PyBytes_FromStringAndSize(NULL, length)
    cdef uint8_t* out = <uint8_t*>PyBytes_AsString(framed)
    for payload in payloads:
        length = len(payload)
        memcpy(out, &length, 8)
        crc = masked_crc32c(out, 8)
        memcpy(out + 8, &crc, 4)
        memcpy(out + HEADER, PyBytes_AsString(payload), length)
        crc = masked_crc32c(out + HEADER, length)
        memcpy(out + HEADER + length, &crc, 4)
        out += length + FRAMING
    return framed


def pack_varints(const int64_t[::1] values):
    cdef bytearray packed = bytearray(10 * values.shape[0])
    cdef uint8_t* out = packed
    cdef Py_ssize_t index, size = 0
    cdef uint64_t value
    for index in range(values.shape[0]):
        value = values[index]
        while value > 127:
            out[size] = value & 127 | 128
            value >>= 7
            size += 1
        out[size] = value
        size += 1
    return out[:size]


def scan(const uint8_t[::1] data):
    cdef Py_ssize_t count = 0, at = 0, size, total = data.shape[0]
    bounds = np.empty(total // FRAMING + 1, np.int64)
    cdef int64_t[::1] out = bounds
    with nogil:
        while True:
            out[count] = at
            count += 1
            size = record_size(&data[at], total - at)
            if size == 0:
                break
            at += size
    return bounds[:count]


def find_header(const uint8_t[::1] data):
    cdef Py_ssize_t at
    for at in range(data.shape[0]):
        if is_header(&data[at], data.shape[0] - at):
            return at
    return -1


def gather(
    const int64_t[::1] descriptors,
    const int64_t[::1] offsets,
    const int64_t[::1] sizes,
    const int64_t[::1] places,
    uint8_t[::1] out,
):
    cdef Py_ssize_t row = 0, end, size, rows = descriptors.shape[0]
    if not rows == offsets.shape[0] == sizes.shape[0] <= places.shape[0]:
        raise ValueError("The arrays differ in length.")
    for end in range(rows):
        if places[end] < 0 or not 0 <= sizes[end] <= out.shape[0] - places[end]:
            raise ValueError("A read lies outside the buffer.")
    with nogil:
        while row < rows:
            size, end = sizes[row], row + 1
            while (  # neighbours share one system call
                end < rows
                and descriptors[end] == descriptors[row]
                and offsets[end] == offsets[row] + size
                and places[end] == places[row] + size
            ):
                size += sizes[end]
                end += 1
            if read_at(descriptors[row], &out[places[row]], size, offsets[row]) != size:
                break
            row = end
    return row


def advise(const int64_t[::1] descriptors, const int64_t[::1] offsets, const int64_t[::1] sizes):
    cdef Py_ssize_t row
    if not descriptors.shape[0] == offsets.shape[0] == sizes.shape[0]:
        raise ValueError("The arrays differ in length.")
    with nogil:
        for row in range(descriptors.shape[0]):
            will_need(descriptors[row], offsets[row], sizes[row])


cdef class Mappings:
    cdef Vector files  # of Piece

    def add(self, int descriptor, size_t size):
        cdef Piece* file = <Piece*>room(&self.files, sizeof(Piece))
        file.start = map_file(descriptor, size)
        file.size = 0 if file.start == NULL else size
        self.files.size += sizeof(Piece)

    def __dealloc__(self):
        cdef Piece file
        for file in (<Piece*>self.files.data)[:self.files.size // sizeof(Piece)]:
            if file.size:
                unmap_file(file.start, file.size)
        free(self.files.data)

    def copy(
        self,
        const int64_t[::1] shards,
        const int64_t[::1] offsets,
        const int64_t[::1] sizes,
        uint8_t[::1] out,
    ):
        cdef size_t row, offset, size, left = out.shape[0], rows = shards.shape[0]
        cdef bytearray memory = bytearray(rows * sizeof(Piece))
        cdef Piece* pieces = <Piece*><char*>memory
        cdef Piece file
        cdef bint whole
        if not shards.shape[0] == offsets.shape[0] == sizes.shape[0]:
            raise ValueError("The arrays differ in length.")
        for row in range(rows):
            if <size_t>shards[row] >= self.files.size // sizeof(Piece):
                return False
            file, offset, size = (<Piece*>self.files.data)[shards[row]], offsets[row], sizes[row]
            if offset >= file.size or size > file.size - offset or size > left:
                return False
            pieces[row].start, pieces[row].size = file.start + offset, size
            left -= size
        guard_enter()
        with nogil:
            whole = guarded_copy(pieces, rows, &out[0])
        guard_leave()
        return whole


cdef object empty = np.empty, as_contiguous = np.ascontiguousarray


cdef class Rows:
    cdef list arrays  # keeps alive what `starts` points at
    cdef object dtype, shape
    cdef size_t size  # of a row
    cdef const int64_t[::1] firsts
    cdef const uintptr_t[::1] starts

    def __init__(self, list arrays):
        form = (arrays[0].dtype, arrays[0].shape[1:], False)
        if any((one.dtype, one.shape[1:], one.dtype.hasobject) != form for one in arrays):
            raise ValueError("The rows are not numbers of one type and shape.")
        self.arrays = arrays = [as_contiguous(one).view() for one in arrays]
        self.dtype, self.shape = arrays[0].dtype, arrays[0].shape[1:]
        self.size = self.dtype.itemsize * math.prod(self.shape)
        self.firsts = np.cumsum([0, *map(len, arrays)], dtype=np.int64)
        self.starts = np.array([array.ctypes.data for array in arrays], np.uintp)

    def take(self, numbers):
        numbers = as_contiguous(numbers, DTYPES[INT64]).ravel()
        cdef Py_ssize_t row, low, left, rows = len(numbers), arrays = self.starts.shape[0]
        cdef const int64_t* wanted = <int64_t*>start_of(numbers)
        cdef const int64_t* firsts = &self.firsts[0]
        cdef bytearray memory = bytearray(rows * sizeof(Piece))
        cdef Piece* pieces = <Piece*><char*>memory
        for row in range(rows):
            if not 0 <= wanted[row] < firsts[arrays]:
                raise IndexError(f"There is no row {wanted[row]}.")
            low, left = 0, arrays
            while left > 1:  # A search without branches, which could not be predicted
                low += left // 2 * (firsts[low + left // 2] <= wanted[row])
                left -= left // 2
            pieces[row].start = <uint8_t*>self.starts[low] + (wanted[row] - firsts[low]) * self.size
            pieces[row].size = self.size
        taken = empty((rows,) + self.shape, self.dtype)
        cdef uint8_t* out = start_of(taken)
        with nogil:
            copy_pieces(pieces, rows, out)
        return taken


cdef uint8_t* start_of(array) except? NULL:
    """Of a contiguous array. A typed view would take longer to make than a small batch does."""
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, 0)
    cdef uint8_t* start = <uint8_t*>view.buf
    PyBuffer_Release(&view)
    return start


def first_damaged(const uint8_t[::1] data, const int64_t[::1] bounds):
    cdef Py_ssize_t row, size, damaged = -1
    check_bounds(bounds, data.shape[0])
    with nogil:
        for row in range(bounds.shape[0] - 1):
            size = bounds[row + 1] - bounds[row]
            if record_size(&data[bounds[row]], size) != size:
                damaged = row
                break
    return damaged


def pad(values, const int64_t[::1] counts, Py_ssize_t width):
    padded = np.empty((counts.shape[0], width), values.dtype)
    cdef const uint8_t[::1] source = values.view(np.uint8)
    cdef uint8_t[:, ::1] out = padded.view(np.uint8)
    cdef Py_ssize_t row, size, at = 0, item = values.itemsize
    for row in range(counts.shape[0]):
        if not 0 <= counts[row] <= width or counts[row] * item > source.shape[0] - at:
            raise ValueError("The counts do not fit the values.")
        size = counts[row] * item
        memcpy(&out[row, 0], &source[at], size)
        memset(&out[row, size], 0, width * item - size)
        at += size
    return padded


def parse(const uint8_t[::1] data, const int64_t[::1] bounds, tuple names=None):
    check_bounds(bounds, data.shape[0])
    cdef Parser parser = Parser(names)
    cdef Py_ssize_t row
    cdef Span record
    with nogil:
        for row in range(bounds.shape[0] - 1):
            record.at, record.end = &data[bounds[row] + HEADER], &data[bounds[row + 1] - 4]
            if not parser.add_record(record, row):
                with gil:
                    raise MalformedError(row)
            if row == 0:  # Expect the rest to be like the first: growing would copy and fault.
                parser.reserve(data.shape[0] // (bounds[1] - bounds[0]))
    return parser.columns()


cdef check_bounds(const int64_t[::1] bounds, Py_ssize_t size):
    cdef Py_ssize_t row
    for row in range(bounds.shape[0] - 1):
        if not 0 <= bounds[row] <= size or not bounds[row] + FRAMING <= bounds[row + 1] <= size:
            raise ValueError("A record lies outside the buffer.")

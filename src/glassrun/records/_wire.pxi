# TFRecord framing and protobuf's wire format. Every read of untrusted bytes goes through these
# functions, and each checks its bounds first.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

cdef extern from "_platform.h" nogil:
    void crc_setup()
    uint32_t masked_crc32c(const uint8_t* at, size_t size)
    uint32_t load32(const uint8_t* at)
    uint64_t load64(const uint8_t* at)

crc_setup()

cdef enum:
    HEADER = 12  # the length and its checksum
    FRAMING = 16  # those, and the checksum after the payload
    MAX_GROUP_DEPTH = 100

cdef enum:  # wire types
    VARINT = 0
    FIXED64 = 1
    DELIMITED = 2
    GROUP = 3
    END_GROUP = 4
    FIXED32 = 5

cdef struct Span:  # the bytes not yet read
    const uint8_t* at
    const uint8_t* end

cdef struct Field:
    uint32_t number
    int wire
    uint64_t value  # of a VARINT
    Span body  # of a DELIMITED, FIXED32 or FIXED64


cdef inline bint is_header(const uint8_t* at, Py_ssize_t available) noexcept nogil:
    return available >= HEADER and masked_crc32c(at, 8) == load32(at + 8)


cdef inline Py_ssize_t record_size(const uint8_t* at, Py_ssize_t available) noexcept nogil:
    """The framed size of the record at `at`, or 0 unless it is whole and both checksums hold."""
    if available < FRAMING or not is_header(at, available):
        return 0
    cdef uint64_t length = load64(at)
    if length > <uint64_t>(available - FRAMING):
        return 0
    if masked_crc32c(at + HEADER, length) != load32(at + HEADER + length):
        return 0
    return length + FRAMING


cdef inline bint read_varint(Span* span, uint64_t* value) noexcept nogil:
    cdef uint64_t result = 0, byte
    cdef int shift = 0
    if span.at < span.end and span.at[0] < 128:
        value[0] = span.at[0]
        span.at += 1
        return True
    while span.at < span.end and shift < 70:
        byte = span.at[0]
        span.at += 1
        result |= (byte & 127) << shift
        if byte < 128:
            value[0] = result
            return True
        shift += 7
    return False


cdef inline bint read_field(Span* span, Field* field) noexcept nogil:
    cdef uint64_t tag, size
    field.value = 0
    field.body.at = field.body.end = span.at
    if not read_varint(span, &tag) or tag < 8 or tag >> 32:
        return False
    field.number, field.wire = <uint32_t>(tag >> 3), tag & 7
    if field.wire == DELIMITED:
        if not read_varint(span, &size):
            return False
    elif field.wire == VARINT:
        return read_varint(span, &field.value)
    elif field.wire == FIXED32 or field.wire == FIXED64:
        size = 4 if field.wire == FIXED32 else 8
    else:
        return field.wire == GROUP or field.wire == END_GROUP
    if size > <uint64_t>(span.end - span.at):
        return False
    field.body.at = span.at
    span.at += size
    field.body.end = span.at
    return True


cdef const uint8_t* group_end(Span span, uint32_t number, int depth) noexcept nogil:
    cdef Field field
    while depth < MAX_GROUP_DEPTH and span.at != NULL and read_field(&span, &field):
        if field.wire == END_GROUP:
            return span.at if field.number == number else NULL
        if field.wire == GROUP:
            span.at = group_end(span, field.number, depth + 1)
    return NULL


cdef inline bint next_field(Span* span, Field* field) noexcept nogil:
    """Read one field, passing over a group's contents. False if it is malformed.

    Loop with `while span.at < span.end`.
    """
    if not read_field(span, field) or field.wire == END_GROUP:
        return False
    if field.wire == GROUP:
        span.at = group_end(span[0], field.number, 0)
        return span.at != NULL
    return True

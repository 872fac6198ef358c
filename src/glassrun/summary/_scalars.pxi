# Finds the scalars in an event file.

cdef enum:
    RECENT_TAGS = 1024

cdef enum:  # kinds of row
    SCALAR, BARE, START, BAD_DATA, BAD_LENGTH

cdef enum:  # TensorFlow's types
    FLOAT = 1, DOUBLE = 2, INT32 = 3, UINT8 = 4, INT16 = 5, INT8 = 6, INT64 = 9, BOOL = 10
    BFLOAT16 = 14, HALF = 19

# By type: the bytes of an element, and the field of TensorProto that may hold it.
cdef int[20] WIDTHS = [0, 4, 8, 4, 1, 2, 1, 0, 0, 8, 1, 0, 0, 0, 2, 0, 0, 0, 0, 2]
cdef int[20] FIELDS = [0, 5, 6, 7, 7, 7, 7, 0, 0, 10, 11, 0, 0, 0, 13, 0, 0, 0, 0, 13]

cdef struct Row:
    int64_t step
    double wall_time
    double value
    int32_t tag
    int32_t kind

cdef struct Rows:
    Row* rows
    Span* tags
    Py_ssize_t count
    Py_ssize_t capacity


cdef inline int push(Rows* found, int kind, int64_t step, double value, Span tag) except -1 nogil:
    cdef void* rows
    cdef void* tags
    if found.count == found.capacity:
        found.capacity = 2 * found.capacity + 1024
        rows = realloc(found.rows, found.capacity * sizeof(Row))
        tags = realloc(found.tags, found.capacity * sizeof(Span))
        found.rows = <Row*>rows if rows else found.rows
        found.tags = <Span*>tags if tags else found.tags
        if rows == NULL or tags == NULL:
            with gil:
                raise MemoryError
    found.rows[found.count] = Row(step, 0, value, -1, kind)
    found.tags[found.count] = tag
    found.count += 1
    return 0


cdef inline bint is_field(Field* field, uint32_t number, int wire) noexcept nogil:
    return field.number == number and field.wire == wire


cdef inline Field last_field(Span span, uint32_t number, int wire) noexcept nogil:
    """Empty or zero if it is absent, as in protobuf."""
    cdef Field field, last
    memset(&last, 0, sizeof(Field))
    while span.at < span.end and next_field(&span, &field):
        if is_field(&field, number, wire):
            last = field
    return last


cdef bint first_element(Span tensor, uint32_t number, uint64_t* bits) noexcept nogil:
    """The first value of a repeated field, packed or not."""
    cdef Field field
    cdef int width = 4 if number == 5 else 8 if number == 6 else 0
    while tensor.at < tensor.end and next_field(&tensor, &field):
        if field.number != number or field.wire == GROUP:
            continue
        if field.wire == VARINT:
            bits[0] = field.value
            return True
        if width and field.body.end - field.body.at >= width:
            memcpy(bits, field.body.at, width)
            return True
        if not width and read_varint(&field.body, bits):
            return True
    return False


cdef double as_double(uint64_t dtype, uint64_t bits) noexcept nogil:
    cdef double wide
    cdef float narrow
    cdef int exponent = bits >> 10 & 31, fraction = bits & 1023
    if dtype == DOUBLE:
        memcpy(&wide, &bits, 8)
        return wide
    if dtype == FLOAT or dtype == BFLOAT16:
        bits <<= 16 * (dtype == BFLOAT16)
        memcpy(&narrow, &bits, 4)
        return narrow
    if dtype == HALF:
        if exponent == 31:
            wide = NAN if fraction else INFINITY
        else:
            wide = ldexp(fraction + 1024, exponent - 25) if exponent else ldexp(fraction, -24)
        return -wide if bits & 0x8000 else wide
    if dtype == INT8 or dtype == INT16:
        return <int8_t>bits if dtype == INT8 else <int16_t>bits
    return <int32_t>bits if dtype == INT32 else <int64_t>bits


cdef bint tensor_scalar(Span tensor, double* number) noexcept nogil:
    cdef uint64_t dtype = last_field(tensor, 1, VARINT).value, bits = 0
    if dtype >= 20 or not WIDTHS[dtype]:
        return False
    cdef Field dim
    cdef Span shape = last_field(tensor, 2, DELIMITED).body
    while shape.at < shape.end and next_field(&shape, &dim):
        if is_field(&dim, 2, DELIMITED) and last_field(dim.body, 1, VARINT).value != 1:
            return False
    cdef Span content = last_field(tensor, 4, DELIMITED).body
    if first_element(tensor, FIELDS[<int>DOUBLE], &bits):
        dtype = DOUBLE
    elif content.at == content.end:
        first_element(tensor, FIELDS[dtype], &bits)
    elif content.end - content.at == WIDTHS[dtype]:
        memcpy(&bits, content.at, WIDTHS[dtype])
    else:
        return False
    number[0] = as_double(dtype, bits)
    return True


cdef inline int scan_value(Span span, Rows* found) except -1 nogil:
    """Add a Summary.Value's row if it is a scalar. Returns whether it is well formed."""
    cdef Field field
    cdef Span tag = Span(NULL, NULL), node = tag, content = tag, metadata = tag, plugin
    cdef int holder = 0
    cdef double number
    while span.at < span.end:
        if not next_field(&span, &field):
            return False
        if is_field(&field, 1, DELIMITED):
            tag = field.body
        elif is_field(&field, 2, FIXED32) or is_field(&field, 8, DELIMITED):
            holder, content = field.number, field.body
        elif is_field(&field, 7, DELIMITED):
            node = field.body
        elif is_field(&field, 9, DELIMITED):
            metadata = field.body
    if tag.at == tag.end:
        tag = node
    if holder == 2:
        push(found, SCALAR, 0, as_double(FLOAT, load32(content.at)), tag)
    elif holder == 8 and tensor_scalar(content, &number):
        plugin = last_field(last_field(metadata, 1, DELIMITED).body, 1, DELIMITED).body
        if plugin.at == plugin.end:
            push(found, BARE, 0, number, tag)
        elif plugin.end - plugin.at == 7 and memcmp(plugin.at, b"scalars", 7) == 0:
            push(found, SCALAR, 0, number, tag)
    return True


cdef inline int scan_event(Span span, Rows* found) except -1 nogil:
    """Add an Event's rows. Returns whether it is well formed."""
    cdef Field field, value
    cdef Py_ssize_t row, first = found.count
    cdef int64_t step = 0
    cdef double wall_time = 0
    while span.at < span.end:
        if not next_field(&span, &field):
            return False
        if is_field(&field, 1, FIXED64):
            memcpy(&wall_time, field.body.at, 8)
        elif is_field(&field, 2, VARINT):
            step = <int64_t>field.value
        elif is_field(&field, 7, DELIMITED) and last_field(field.body, 1, VARINT).value == 1:
            push(found, START, 0, 0, Span(NULL, NULL))
        elif is_field(&field, 5, DELIMITED):
            while field.body.at < field.body.end:
                if not next_field(&field.body, &value):
                    return False
                if is_field(&value, 1, DELIMITED) and not scan_value(value.body, found):
                    return False
    for row in range(first, found.count):
        found.rows[row].step, found.rows[row].wall_time = step, wall_time
    return True


cdef Py_ssize_t scan_some(const uint8_t[::1] data, Py_ssize_t offset, Rows* found) except -1 nogil:
    """Fill `found` with a few thousand rows. Returns where to go on, or the size if nowhere."""
    cdef Py_ssize_t first, available
    cdef const uint8_t* at
    cdef uint64_t length
    cdef bint intact
    while found.count < 8192:
        at, available, first = &data[0] + offset, data.shape[0] - offset, found.count
        if not is_header(at, available):
            if available >= HEADER:
                push(found, BAD_LENGTH, offset, 0, Span(NULL, NULL))
            return data.shape[0]
        length = load64(at)
        if available < FRAMING or length > <uint64_t>(available - FRAMING):
            return data.shape[0]
        intact = scan_event(Span(at + HEADER, at + HEADER + length), found)
        # A large record without scalars is a picture or the like, whose bytes we need not touch.
        if intact and (found.count > first or length < 1024):
            intact = masked_crc32c(at + HEADER, length) == load32(at + HEADER + length)
        if not intact:
            found.count = first
            push(found, BAD_DATA, offset, 0, Span(NULL, NULL))
        offset += length + FRAMING
    return offset


cdef struct KnownTag:
    Span tag
    int32_t number


cdef inline int32_t tag_number(Span tag, dict numbers, KnownTag* recent) except -1:
    """`recent` is a cache, which spares most rows the making of a bytes object."""
    cdef Py_ssize_t size = tag.end - tag.at
    cdef KnownTag* known = recent + masked_crc32c(tag.at, size) % RECENT_TAGS
    if not size or known.tag.end - known.tag.at != size or memcmp(known.tag.at, tag.at, size):
        known[0] = KnownTag(tag, numbers.setdefault((<char*>tag.at)[:size], len(numbers)))
    return known.number


def scan_scalars(const uint8_t[::1] data, dict numbers):
    cdef Rows found = Rows(NULL, NULL, 0, 0)
    cdef KnownTag[RECENT_TAGS] recent
    cdef Py_ssize_t offset = 0, row
    cdef bytearray rows = bytearray()
    memset(recent, 0, sizeof(recent))
    try:
        while offset < data.shape[0]:
            found.count = 0
            with nogil:
                offset = scan_some(data, offset, &found)
            for row in range(found.count):
                if found.rows[row].kind <= BARE:
                    found.rows[row].tag = tag_number(found.tags[row], numbers, recent)
            rows += (<char*>found.rows)[:found.count * sizeof(Row)]
    finally:
        free(found.rows)
        free(found.tags)
    return rows

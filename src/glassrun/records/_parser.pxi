# Example and SequenceExample to columns, in one pass, merging repeated fields as protobuf does.

cdef enum:
    JOINED = 0  # These four are the order of Column.values; the last three are also kinds.
    BYTES = 1
    FLOAT = 2
    INT64 = 3
    VECTORS = 8  # in a Builder, side by side

cdef struct Vector:
    uint8_t* data
    Py_ssize_t size, capacity  # in bytes

cdef struct Builder:  # a Column, while it grows
    Span name
    bint is_list
    Vector rows, steps, kinds, counts
    Vector values[4]


cdef int grow(Vector* vector, Py_ssize_t extra) except -1 nogil:
    cdef Py_ssize_t capacity = vector.size + extra + vector.capacity + 64
    cdef void* data = realloc(vector.data, capacity)
    if data == NULL:
        with gil:
            raise MemoryError()
    vector.data, vector.capacity = <uint8_t*>data, capacity
    return 0


cdef inline uint8_t* room(Vector* vector, Py_ssize_t extra) except NULL nogil:
    """The end of the vector, with space after it for `extra` bytes."""
    if extra >= vector.capacity - vector.size:
        grow(vector, extra)
    return vector.data + vector.size


cdef inline int push(Vector* vector, int64_t value) except -1 nogil:
    (<int64_t*>room(vector, 8))[0] = value
    vector.size += 8
    return 0


cdef inline int64_t last(Vector* vector) noexcept nogil:
    return (<int64_t*>(vector.data + vector.size - 8))[0]


cdef inline int64_t pop(Vector* vector) noexcept nogil:
    cdef int64_t value = last(vector)
    vector.size -= 8
    return value


cdef inline int extend(Vector* vector, Span span) except -1 nogil:
    memcpy(room(vector, span.end - span.at), span.at, span.end - span.at)
    vector.size += span.end - span.at
    return 0


cdef inline int add_varints(Vector* vector, Span packed) except -1 nogil:
    cdef uint64_t* out = <uint64_t*>room(vector, 8 * (packed.end - packed.at))
    cdef uint32_t word, ends, mask
    while packed.at < packed.end:
        word = load32(packed.at)  # Within the buffer, since a checksum follows every payload.
        ends = ~word & 0x80808080U
        if ends:  # Lengths are hard to predict, so up to four bytes go without a branch.
            mask = ends ^ (ends - 1)
            word &= mask
            out[0] = word & 0x7F | word >> 1 & 0x3F80 | word >> 2 & 0x1FC000 | word >> 3 & 0xFE00000
            packed.at += (mask & 0x01010101U) * 0x01010101U >> 24
        elif not read_varint(&packed, out):
            return False
        out += 1
    vector.size = <uint8_t*>out - vector.data
    return packed.at == packed.end


cdef inline int add_values(Builder* column, int kind, Span body) except -1 nogil:
    """Append packed numbers, or one byte string. Like those below, False if it is malformed."""
    if kind == INT64:
        return add_varints(&column.values[INT64], body)
    if kind == BYTES:
        push(&column.values[BYTES], body.end - body.at)
    elif (body.end - body.at) & 3:
        return False
    extend(&column.values[JOINED if kind == BYTES else FLOAT], body)
    return True


cdef int add_list(Builder* column, int kind, Span span) except -1 nogil:
    cdef Field field
    while span.at < span.end:
        if not next_field(&span, &field):
            return False
        if field.number != 1:
            continue
        if field.wire == VARINT and kind == INT64:
            push(&column.values[INT64], field.value)
        elif field.wire == DELIMITED or (field.wire == FIXED32 and kind == FLOAT):
            if not add_values(column, kind, field.body):
                return False
    return True


cdef inline int end_cell(Builder* column, int kind, Py_ssize_t before) except -1 nogil:
    push(&column.kinds, kind)
    return push(&column.counts, (column.values[kind].size - before) >> (2 if kind == FLOAT else 3))


cdef int add_cell(Builder* column, Span span, bint in_entry) except -1 nogil:
    """Append a Feature, or the merger of all Features in a map entry. The last kind wins."""
    cdef Field outer, field
    cdef Span feature = span
    cdef int kind = 0
    cdef Py_ssize_t joined_before = column.values[JOINED].size, before = joined_before
    while span.at < span.end:
        if not in_entry:
            span.at = span.end
        elif not next_field(&span, &outer):
            return False
        elif outer.number == 2 and outer.wire == DELIMITED:
            feature = outer.body
        else:
            continue
        while feature.at < feature.end:
            if not next_field(&feature, &field):
                return False
            if field.number > INT64 or field.wire != DELIMITED:
                continue
            if <int>field.number != kind:
                if kind:
                    column.values[kind].size, column.values[JOINED].size = before, joined_before
                kind = field.number
                before = column.values[kind].size
            if not add_list(column, kind, field.body):
                return False
    if kind or not in_entry:
        end_cell(column, kind, before)
    return True


cdef int add_steps(Builder* column, Span entry) except -1 nogil:
    cdef Field value, step
    while entry.at < entry.end:
        if not next_field(&entry, &value):
            return False
        while value.number == 2 and value.wire == DELIMITED and value.body.at < value.body.end:
            if not next_field(&value.body, &step):
                return False
            if step.number == 1 and step.wire == DELIMITED:
                if not add_cell(column, step.body, False):
                    return False
    return True


cdef inline void forget_row(Builder* column, Py_ssize_t row) noexcept nogil:
    """Undo an earlier entry of this record, since the last entry of a key wins."""
    cdef int64_t kind, count, cells
    if column.rows.size == 0 or last(&column.rows) != row:
        return
    pop(&column.rows)
    for cells in range(pop(&column.steps) if column.is_list else 1):
        kind, count = pop(&column.kinds), pop(&column.counts)
        if kind == BYTES:
            for _ in range(count):
                column.values[JOINED].size -= pop(&column.values[BYTES])
        else:
            column.values[kind].size -= count * (4 if kind == FLOAT else 8)


cdef int add_entry(Builder* column, Span entry, Py_ssize_t row) except -1 nogil:
    cdef Py_ssize_t before = column.kinds.size
    if not (add_steps(column, entry) if column.is_list else add_cell(column, entry, True)):
        return False
    if column.is_list:
        push(&column.steps, (column.kinds.size - before) >> 3)
    if column.is_list or column.kinds.size > before:
        push(&column.rows, row)
    return True


cdef inline int enter(Span* span) noexcept nogil:
    """If the span is one delimited field with a one-byte tag, narrow it to the body.

    Returns the field's number, or 0.
    """
    cdef uint64_t size
    if span.at == span.end or span.at[0] & 0x87 != DELIMITED:
        return 0
    cdef int number = span.at[0] >> 3
    span.at += 1
    return number if read_varint(span, &size) and size == <uint64_t>(span.end - span.at) else 0


cdef inline int usual_entry(Span entry, Span* name, Span* body) noexcept nogil:
    """The kind of an entry as nearly all writers lay it out: a short key and one chunk. Else 0."""
    if entry.end - entry.at < 2 or entry.at[0] != 0x0A:
        return 0
    if entry.at[1] > 127 or entry.at[1] > entry.end - entry.at - 2:
        return 0
    name.at = entry.at + 2
    body.at = name.end = name.at + entry.at[1]
    body.end = entry.end
    cdef int kind = enter(body) if enter(body) == 2 else 0
    return kind if 0 < kind <= INT64 and enter(body) == 1 else 0


cdef inline uint64_t hash_name(Span name) noexcept nogil:
    cdef uint64_t value = 0
    while name.end - name.at >= 8:
        value = (value ^ value >> 32 ^ load64(name.at)) * 0x9E3779B97F4A7C15ULL
        name.at += 8
    while name.at < name.end:
        value = value * 129 + name.at[0]
        name.at += 1
    return (value ^ value >> 32) * 0x9E3779B97F4A7C15ULL >> 32


@cython.final
cdef class Parser:
    cdef Vector builders
    cdef Vector slots  # a hash table of builder numbers; -1 is free
    cdef Py_ssize_t count
    cdef bint wants_all
    cdef tuple names  # keeps alive what the builders point at

    def __cinit__(self, tuple names):
        cdef bytes name
        cdef Span span
        self.names, self.wants_all = names, names is None
        self.rehash(64)
        for name in names or ():
            span.at = <const uint8_t*>PyBytes_AsString(name)
            span.end = span.at + len(name)
            self.find(span, False, True)
            self.find(span, True, True)

    def __dealloc__(self):
        cdef Builder* column
        cdef Vector* vector
        cdef Py_ssize_t index
        for index in range(self.count):
            column = <Builder*>self.builders.data + index
            for vector in (&column.rows)[:VECTORS]:
                free(vector.data)
        free(self.builders.data)
        free(self.slots.data)

    cdef inline int64_t* slot(self, Span name, bint is_list) noexcept nogil:
        cdef int64_t* slots = <int64_t*>self.slots.data
        cdef uint64_t mask = (self.slots.size >> 3) - 1, at = (hash_name(name) + is_list) & mask
        cdef Py_ssize_t size = name.end - name.at
        cdef Builder* column
        while slots[at] >= 0:
            column = <Builder*>self.builders.data + slots[at]
            if column.is_list == is_list and column.name.end - column.name.at == size:
                if memcmp(column.name.at, name.at, size) == 0:
                    break
            at = (at + 1) & mask
        return slots + at

    cdef int rehash(self, Py_ssize_t slots) except -1 nogil:
        cdef Builder* columns = <Builder*>self.builders.data
        cdef Py_ssize_t index
        self.slots.size = 0
        memset(room(&self.slots, 8 * slots), 255, 8 * slots)
        self.slots.size = 8 * slots
        for index in range(self.count):
            self.slot(columns[index].name, columns[index].is_list)[0] = index
        return 0

    cdef inline int64_t find(self, Span name, bint is_list, bint create) except -2 nogil:
        cdef int64_t* slot = self.slot(name, is_list)
        if slot[0] >= 0 or not create:
            return slot[0]
        cdef Builder* column = <Builder*>room(&self.builders, sizeof(Builder))
        memset(column, 0, sizeof(Builder))
        column.name, column.is_list = name, is_list
        slot[0] = self.count
        self.builders.size += sizeof(Builder)
        self.count += 1
        if 4 * self.count > self.slots.size >> 3:
            self.rehash(4 * (self.slots.size >> 3))
        return self.count - 1

    cdef int add_record(self, Span record, Py_ssize_t row) except -1 nogil:
        cdef Field section, entry
        while record.at < record.end:
            if not next_field(&record, &section):
                return False
            if section.number > 2 or section.wire != DELIMITED:
                continue
            while section.body.at < section.body.end:
                if not next_field(&section.body, &entry):
                    return False
                if entry.number == 1 and entry.wire == DELIMITED:
                    if not self.add(entry.body, section.number == 2, row):
                        return False
        return True

    cdef inline int add(self, Span entry, bint is_list, Py_ssize_t row) except -1 nogil:
        cdef Span name, body = entry, rest = entry
        cdef Field field
        name.at = name.end = entry.at
        cdef int kind = 0 if is_list else usual_entry(entry, &name, &body)
        while kind == 0 and rest.at < rest.end:
            if not next_field(&rest, &field):
                return False
            if field.number == 1 and field.wire == DELIMITED:
                name = field.body
        cdef int64_t index = self.find(name, is_list, self.wants_all)
        if index < 0:
            return True
        cdef Builder* column = <Builder*>self.builders.data + index
        forget_row(column, row)
        if kind == 0:
            return add_entry(column, entry, row)
        cdef Py_ssize_t before = column.values[kind].size
        if not add_values(column, kind, body):
            return False
        end_cell(column, kind, before)
        push(&column.rows, row)
        return True

    cdef int reserve(self, Py_ssize_t times) except -1 nogil:
        cdef Builder* column
        cdef Vector* vector
        cdef Py_ssize_t index
        for index in range(self.count):
            column = <Builder*>self.builders.data + index
            for vector in (&column.rows)[:VECTORS]:
                if vector.size:
                    room(vector, vector.size * times)
        return 0

    cdef tuple columns(self):
        cdef Builder* column
        cdef Py_ssize_t index
        cdef dict features = {}, lists = {}
        for index in range(self.count):
            column = <Builder*>self.builders.data + index
            if not column.rows.size:
                continue
            kind, width = shared_value(&column.kinds), shared_value(&column.counts)
            name = column.name.at[:column.name.end - column.name.at].decode("utf-8", "replace")
            (lists if column.is_list else features)[name] = new_tuple(Column, (
                to_array(&column.rows, INT64),
                to_array(&column.steps, INT64) if column.is_list else None,
                to_array(&column.kinds, INT64),
                to_array(&column.counts, INT64),
                kind,
                width,
                (
                    to_array(&column.values[JOINED], JOINED),
                    to_array(&column.values[BYTES], INT64),
                    to_array(&column.values[FLOAT], FLOAT),
                    to_array(&column.values[INT64], INT64),
                ),
            ))
        return features, lists


cdef int64_t shared_value(Vector* vector) noexcept:
    cdef int64_t* values = <int64_t*>vector.data
    if vector.size == 0 or memcmp(values, values + 1, vector.size - 8):
        return -1
    return values[0]


@cython.final
cdef class Memory:
    """Owns what a vector held, so that NumPy can use it without a copy."""
    cdef Vector vector

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.vector.data, self.vector.size, False, flags)

    def __dealloc__(self):
        free(self.vector.data)


cdef object new_tuple = tuple.__new__, frombuffer = np.frombuffer
cdef tuple DTYPES = tuple(map(np.dtype, ("uint8", "int64", "float32", "int64")))
cdef tuple EMPTY = tuple([np.empty(0, dtype) for dtype in DTYPES])


cdef object to_array(Vector* vector, int kind):
    if vector.size == 0:
        return EMPTY[kind]
    cdef Memory memory = Memory.__new__(Memory)
    memory.vector, vector.data = vector[0], NULL
    return frombuffer(memory, DTYPES[kind])

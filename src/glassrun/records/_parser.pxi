# Example and SequenceExample to columns, in one pass, merging repeated fields as protobuf does.

cdef enum:
    JOINED = 0  # These four are the order of Column.values; the last three are also kinds.
    BYTES = 1
    FLOAT = 2
    INT64 = 3

cdef struct Vector:
    uint8_t* data
    Py_ssize_t size, capacity  # in bytes

cdef struct Builder:  # a Column, while it grows
    Span name
    bint is_list
    Py_ssize_t row  # the last one seen, and the sizes from before it, to undo a repeated key
    Py_ssize_t cells_before
    Py_ssize_t values_before[4]
    Vector rows, steps, kinds, counts
    Vector values[4]


cdef int grow(Vector* vector, Py_ssize_t extra) except -1 nogil:
    cdef Py_ssize_t capacity = 2 * (vector.size + extra) + 240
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


cdef inline int extend(Vector* vector, Span span) except -1 nogil:
    memcpy(room(vector, span.end - span.at), span.at, span.end - span.at)
    vector.size += span.end - span.at
    return 0


cdef inline int add_varints(Vector* vector, Span packed) except -1 nogil:
    cdef uint64_t* out = <uint64_t*>room(vector, 8 * (packed.end - packed.at))
    while packed.at < packed.end:
        if not read_varint(&packed, out):
            return False
        out += 1
    vector.size = <uint8_t*>out - vector.data
    return True


cdef inline int add_list(Builder* column, int kind, Span span) except -1 nogil:
    """Append a BytesList, FloatList or Int64List. Like those below, False if it is malformed."""
    cdef Field field
    while span.at < span.end:
        if not next_field(&span, &field):
            return False
        if field.number != 1:
            continue
        if kind == INT64:
            if field.wire == VARINT:
                push(&column.values[INT64], field.value)
            elif field.wire == DELIMITED and not add_varints(&column.values[INT64], field.body):
                return False
        elif kind == FLOAT:
            if field.wire == DELIMITED or field.wire == FIXED32:
                if (field.body.end - field.body.at) & 3:
                    return False
                extend(&column.values[FLOAT], field.body)
        elif field.wire == DELIMITED:
            push(&column.values[BYTES], field.body.end - field.body.at)
            extend(&column.values[JOINED], field.body)
    return True


cdef inline int add_cell(Builder* column, Span span, bint in_entry) except -1 nogil:
    """Append a Feature, or the merger of all Features in a map entry. The last kind wins."""
    cdef Field outer, field
    cdef Span feature = span
    cdef int kind = 0
    cdef Py_ssize_t before = 0, joined_before = column.values[JOINED].size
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
        push(&column.kinds, kind)
        before = column.values[kind].size - before if kind else 0
        push(&column.counts, before >> (2 if kind == FLOAT else 3))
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


cdef inline int add_entry(Builder* column, Span entry, Py_ssize_t row) except -1 nogil:
    cdef int kind
    if column.row == row:  # The last entry of a key wins.
        if column.rows.size and (<int64_t*>(column.rows.data + column.rows.size))[-1] == row:
            column.rows.size -= 8
            column.steps.size -= 8 * column.is_list
        column.kinds.size = column.counts.size = column.cells_before
        for kind in range(4):
            column.values[kind].size = column.values_before[kind]
    column.row, column.cells_before = row, column.kinds.size
    for kind in range(4):
        column.values_before[kind] = column.values[kind].size
    if not (add_steps(column, entry) if column.is_list else add_cell(column, entry, True)):
        return False
    if column.is_list:
        push(&column.steps, (column.kinds.size - column.cells_before) >> 3)
    if column.is_list or column.kinds.size > column.cells_before:
        push(&column.rows, row)
    return True


cdef inline uint64_t hash_name(Span name) noexcept nogil:
    cdef uint64_t value = 0
    while name.at < name.end:
        value = value * 33 + name.at[0]
        name.at += 1
    return value * 0x9E3779B97F4A7C15ULL >> 32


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
            span.at = <const uint8_t*>PyBytes_AS_STRING(name)
            span.end = span.at + len(name)
            self.find(span, False, True)
            self.find(span, True, True)

    def __dealloc__(self):
        cdef Builder* column
        cdef Py_ssize_t index, kind
        for index in range(self.count):
            column = <Builder*>self.builders.data + index
            free(column.rows.data)
            free(column.steps.data)
            free(column.kinds.data)
            free(column.counts.data)
            for kind in range(4):
                free(column.values[kind].data)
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
        column.name, column.is_list, column.row = name, is_list, -1
        slot[0] = self.count
        self.builders.size += sizeof(Builder)
        self.count += 1
        if 4 * self.count > self.slots.size >> 3:
            self.rehash(4 * (self.slots.size >> 3))
        return self.count - 1

    cdef int add_record(self, Span record, Py_ssize_t row) except -1 nogil:
        cdef Field section, entry, field
        cdef Span rest, name
        cdef int64_t index
        while record.at < record.end:
            if not next_field(&record, &section):
                return False
            if section.number > 2 or section.wire != DELIMITED:
                continue
            while section.body.at < section.body.end:
                if not next_field(&section.body, &entry):
                    return False
                if entry.number != 1 or entry.wire != DELIMITED:
                    continue
                rest = entry.body
                name.at = name.end = rest.at
                while rest.at < rest.end:
                    if not next_field(&rest, &field):
                        return False
                    if field.number == 1 and field.wire == DELIMITED:
                        name = field.body
                index = self.find(name, section.number == 2, self.wants_all)
                if index >= 0:
                    if not add_entry(<Builder*>self.builders.data + index, entry.body, row):
                        return False
        return True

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

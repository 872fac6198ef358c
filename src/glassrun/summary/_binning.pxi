# Histograms. A number's bucket comes from its bits, by one look-up and one addition.

cdef extern from "_moments.h" nogil:
    ctypedef struct Moments:
        double low, high, total, squares
    Moments merged(Moments a, Moments b)
    Moments moments(const void* values, int wide, size_t size)

ctypedef fused Bits:
    uint32_t
    uint64_t

cdef enum:
    BLOCK = 3072  # Small enough to stay in the nearest cache between passes.
    LANES = 8  # Separate tallies, so that equal neighbours do not wait for each other.
    CELL_BITS_32 = 19  # A cell is the numbers that share a sign, an exponent and four more bits.
    CELL_BITS_64 = 48


class Binner:
    """A slot is a stretch of bit patterns within one bucket.

    A cell's ends differ by at most a sixteenth, and edges must grow faster than that, so at most
    one slot begins inside a cell. Adding the cell's offset to a pattern leaves the slot's number
    in the top bits: the carry does the comparison.
    """

    def __init__(self, edges, dtype):
        self.size, self.bits = len(edges) + 1, np.dtype(f"u{np.dtype(dtype).itemsize}").type
        shift = self.bits(CELL_BITS_32 if dtype == np.float32 else CELL_BITS_64)
        cell_size, nearest = self.bits(1) << shift, edges.astype(dtype)
        least_within = np.where(nearest < edges, np.nextafter(nearest, dtype(np.inf)), nearest)
        # Negative numbers fall as their patterns rise, so their slots begin just past an edge.
        zeros = np.array([0.0, -0.0, -np.finfo(dtype).smallest_subnormal], dtype).view(self.bits)
        starts = np.union1d(least_within.view(self.bits) + (edges < 0), zeros)
        self.buckets = np.searchsorted(edges, starts.view(dtype), "right")
        cells = np.arange((np.iinfo(self.bits).max >> int(shift)) + 1, dtype=self.bits) << shift
        slots = np.searchsorted(starts, cells, "right")
        room = np.minimum(np.append(starts, starts[:1])[slots] - cells, cell_size)
        self.offsets = ((slots - 1).astype(self.bits) << shift) - cells + (cell_size - room)

    def count(self, values):
        tallies = np.zeros((len(self.buckets), LANES), np.int64)
        statistics = tally_all(values.view(self.bits), self.offsets, tallies)
        counts = np.bincount(self.buckets, tallies.sum(axis=1), self.size)
        return counts, (int(counts.sum()), *statistics)


def tally_all(const Bits[::1] values, const Bits[::1] offsets, int64_t[:, ::1] tallies):
    cdef bint wide = sizeof(Bits) == 8
    cdef Bits infinity = <Bits>(0x7FF0000000000000ULL if wide else 0x7F800000ULL)
    cdef Bits[BLOCK] finite
    cdef const Bits* block
    cdef Moments part, whole = Moments(INFINITY, -INFINITY, 0, 0)
    cdef Py_ssize_t start = 0, size, kept, at
    with nogil:
        while start < values.shape[0]:
            block, size = &values[start], min(<Py_ssize_t>BLOCK, values.shape[0] - start)
            start += size
            part = moments(block, wide, size)
            if not isfinite(part.total):
                kept = 0
                for at in range(size):
                    finite[kept] = block[at]
                    kept += block[at] & infinity != infinity
                block, size = finite, kept
                part = moments(block, wide, size)
            whole = merged(whole, part)
            if part.low == part.high:
                tallies[slot(block[0], &offsets[0]), 0] += size
            else:
                tally(block, size, &offsets[0], &tallies[0, 0])
    return whole.low, whole.high, whole.total, whole.squares


cdef inline size_t slot(Bits bits, const Bits* offsets) noexcept nogil:
    cdef int shift = CELL_BITS_64 if sizeof(Bits) == 8 else CELL_BITS_32
    return <Bits>(bits + offsets[bits >> shift]) >> shift


cdef inline void tally(
    const Bits* block, Py_ssize_t size, const Bits* offsets, int64_t* tallies
) noexcept nogil:
    cdef Py_ssize_t at, lane
    for at in range(size // LANES):
        for lane in range(LANES):
            tallies[slot(block[at * LANES + lane], offsets) * LANES + lane] += 1
    for at in range(size - size % LANES, size):
        tallies[slot(block[at], offsets) * LANES] += 1

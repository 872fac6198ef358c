# Histograms. A number's bucket comes from its bits, by one look-up and one addition.

cdef extern from "_tally.h" nogil:
    enum: LANES, SLOTS, CELL_BITS_32, CELL_BITS_64
    ctypedef uint32_t Lane[SLOTS]
    ctypedef struct Moments:
        double low, high, total, squares
    Moments merged(Moments a, Moments b)
    size_t slot(const void* values, int wide, size_t at, const void* offsets)
    Moments tally(const void* values, int wide, size_t size, const void* offsets, Lane* tallies)

ctypedef fused Bits:
    uint32_t
    uint64_t

cdef enum:
    BLOCK = 3072  # Small enough to stay in the nearest cache, where it needs a second pass.
    RUN = 1024 * BLOCK  # The tallies are emptied long before they could overflow.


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
        others = [0.0, -0.0, -np.finfo(dtype).smallest_subnormal, np.inf, -np.inf]
        starts = least_within.view(self.bits) + (edges < 0)
        starts = np.union1d(starts, np.array(others, dtype).view(self.bits))
        if len(starts) > SLOTS:
            raise ValueError("There are too many edges.")
        self.buckets = np.searchsorted(edges, starts.view(dtype), "right").astype(np.int64)
        self.buckets[np.isinf(starts.view(dtype))] = self.size  # NaN's patterns follow infinity's.
        cells = np.arange((np.iinfo(self.bits).max >> int(shift)) + 1, dtype=self.bits) << shift
        slots = np.searchsorted(starts, cells, "right")
        room = np.minimum(np.append(starts, starts[:1])[slots] - cells, cell_size)
        self.offsets = ((slots - 1).astype(self.bits) << shift) - cells + (cell_size - room)

    def count(self, values):
        counts = np.zeros(self.size + 1, np.int64)
        statistics = tally_all(values.view(self.bits), self.offsets, self.buckets, counts)
        return counts[:-1], (len(values) - int(counts[-1]), *statistics)


def tally_all(
    const Bits[::1] values,
    const Bits[::1] offsets,
    const int64_t[::1] buckets,
    int64_t[::1] counts,
):
    cdef bint is_flat, wide = sizeof(Bits) == 8
    cdef Bits infinity = <Bits>(0x7FF0000000000000ULL if wide else 0x7F800000ULL)
    cdef Bits[BLOCK] finite
    cdef Lane[LANES] tallies
    cdef const Bits* block
    cdef Moments part, whole = Moments(INFINITY, -INFINITY, 0, 0)
    cdef Py_ssize_t start = 0, size, kept, at, lane
    with nogil:
        while start < values.shape[0]:
            if start % RUN == 0:
                memset(tallies, 0, sizeof(tallies))
            block, size = &values[start], min(<Py_ssize_t>BLOCK, values.shape[0] - start)
            start += size
            is_flat = memcmp(block, block + 1, min(size - 1, 32) * sizeof(Bits)) == 0
            if is_flat:  # If the rest are like these, they can be counted at once.
                part = tally(block, wide, size, NULL, NULL)
                is_flat = part.low == part.high and isfinite(part.total)
            if is_flat:
                tallies[0][slot(block, wide, 0, &offsets[0])] += size
            else:
                part = tally(block, wide, size, &offsets[0], tallies)
            if not isfinite(part.total):
                kept = 0
                for at in range(size):
                    finite[kept] = block[at]
                    kept += block[at] & infinity != infinity
                part = tally(finite, wide, kept, NULL, NULL)
            whole = merged(whole, part)
            if start % RUN == 0 or start == values.shape[0]:
                for at in range(buckets.shape[0]):
                    for lane in range(LANES):
                        counts[buckets[at]] += tallies[lane][at]
    return whole.low, whole.high, whole.total, whole.squares

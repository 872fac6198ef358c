/* What differs between machines: CRC-32C instructions, chosen at run time, and positioned reads. */
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The kernel needs a little-endian machine."
#endif

#ifdef _WIN32
#define read_at(descriptor, out, size, offset) (-1) /* The caller seeks and reads instead. */
#else
#include <unistd.h>
#define read_at pread
#endif

#ifdef __linux__
#include <fcntl.h>
#define will_need(descriptor, offset, size) posix_fadvise(descriptor, offset, size, POSIX_FADV_WILLNEED)
#else
#define will_need(descriptor, offset, size)
#endif

#if defined(__x86_64__) && defined(__GNUC__)
#include <nmmintrin.h>
#define CRC_TARGET __attribute__((target("sse4.2")))
#define CRC_SUPPORTED __builtin_cpu_supports("sse4.2")
#define CRC_WORD _mm_crc32_u64
#define CRC_BYTE _mm_crc32_u8
#elif defined(_M_X64)
#include <intrin.h>
static int has_sse42(void) { int info[4]; __cpuid(info, 1); return info[2] >> 20 & 1; }
#define CRC_TARGET
#define CRC_SUPPORTED has_sse42()
#define CRC_WORD _mm_crc32_u64
#define CRC_BYTE _mm_crc32_u8
#elif defined(__ARM_FEATURE_CRC32)
#include <arm_acle.h>
#define CRC_TARGET
#define CRC_SUPPORTED 1
#define CRC_WORD __crc32cd
#define CRC_BYTE __crc32cb
#elif defined(__aarch64__) && defined(__linux__) && !defined(__clang__)
#include <arm_acle.h>
#include <sys/auxv.h>
#define CRC_TARGET __attribute__((target("+crc")))
#define CRC_SUPPORTED (getauxval(AT_HWCAP) & HWCAP_CRC32)
#define CRC_WORD __crc32cd
#define CRC_BYTE __crc32cb
#endif

static inline uint32_t load32(const uint8_t *at) { uint32_t v; memcpy(&v, at, 4); return v; }
static inline uint64_t load64(const uint8_t *at) { uint64_t v; memcpy(&v, at, 8); return v; }

static uint32_t crc_table[256];

static uint32_t crc_by_table(uint32_t crc, const uint8_t *at, size_t size) {
    while (size--) crc = crc_table[(crc ^ *at++) & 255] ^ crc >> 8;
    return crc;
}

static uint32_t (*crc_update)(uint32_t, const uint8_t *, size_t) = crc_by_table;

#ifdef CRC_WORD
/* The instruction takes three cycles and can start on each, so three lanes run at once. */
#define CRC_LANE 256
static uint32_t lane_table[4][256]; /* what each byte of a CRC becomes after a lane of zeros */

static inline uint32_t past_lane(uint64_t crc) {
    return lane_table[0][crc & 255] ^ lane_table[1][crc >> 8 & 255]
        ^ lane_table[2][crc >> 16 & 255] ^ lane_table[3][crc >> 24 & 255];
}

CRC_TARGET static uint32_t crc_by_instruction(uint32_t start, const uint8_t *at, size_t size) {
    uint64_t crc = start;
    for (; size >= 3 * CRC_LANE; at += 3 * CRC_LANE, size -= 3 * CRC_LANE) {
        uint64_t second = 0, third = 0;
        for (int n = 0; n < CRC_LANE; n += 8) {
            crc = CRC_WORD(crc, load64(at + n));
            second = CRC_WORD(second, load64(at + CRC_LANE + n));
            third = CRC_WORD(third, load64(at + 2 * CRC_LANE + n));
        }
        crc = past_lane(past_lane(crc) ^ second) ^ third;
    }
    for (; size >= 8; at += 8, size -= 8) crc = CRC_WORD(crc, load64(at));
    while (size--) crc = CRC_BYTE((uint32_t)crc, *at++);
    return (uint32_t)crc;
}
#endif

static void crc_setup(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0x82F63B78u : 0);
        crc_table[byte] = crc;
    }
#ifdef CRC_WORD
    static const uint8_t zeros[CRC_LANE] = {0};
    if (!CRC_SUPPORTED) return;
    crc_update = crc_by_instruction;
    for (uint32_t n = 0; n < 1024; n++)
        lane_table[n >> 8][n & 255] = crc_update((n & 255) << 8 * (n >> 8), zeros, CRC_LANE);
#endif
}

static inline uint32_t masked_crc32c(const uint8_t *at, size_t size) {
    uint32_t crc = ~crc_update(0xFFFFFFFFu, at, size);
    return (crc >> 15 | crc << 17) + 0xA282EAD8u;
}

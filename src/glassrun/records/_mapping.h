/* Copying from mapped files. A file that was cut raises SIGBUS where its lost pages are touched,
   so copies run under a handler that turns that into a failure. Nothing else reads a mapping. */
#include <stdint.h>
#include <string.h>

typedef struct { const uint8_t *start; size_t size; } Piece;

#ifdef __GNUC__
__attribute__((noinline))
#else
#define __builtin_prefetch(at)
#endif
static void copy_pieces(const Piece *pieces, size_t count, uint8_t *out) {
    for (size_t n = 0; n < count; out += pieces[n++].size) {
        const Piece *soon = &pieces[n + 8 < count ? n + 8 : n]; /* Cache misses then overlap. */
        for (size_t at = 0; at < soon->size && at < 512; at += 64)
            __builtin_prefetch(soon->start + at);
        memcpy(out, pieces[n].start, pieces[n].size);
    }
}

#ifdef _WIN32
#define map_file(descriptor, size) NULL
#define unmap_file(at, size)
#define guard_enter()
#define guard_leave()
#define guarded_copy(pieces, count, out) 0
#else
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>

static const uint8_t *map_file(int descriptor, size_t size) {
    void *at = mmap(NULL, size, PROT_READ, MAP_SHARED, descriptor, 0);
    return at == MAP_FAILED ? NULL : at;
}

static void unmap_file(const uint8_t *at, size_t size) { munmap((void *)at, size); }

static __thread sigjmp_buf *volatile escape;
static struct sigaction displaced;
static int guards;

static void on_bus_error(int number) {
    if (escape) siglongjmp(*escape, 1);
    sigaction(number, &displaced, NULL); /* Another thread's fault, and not ours to handle. */
    raise(number);
}

/* Both need the GIL. The handler is set for each copy, since DataLoader's workers and
   faulthandler set their own at any time. */
static void guard_enter(void) {
    struct sigaction ours = {.sa_handler = on_bus_error, .sa_flags = SA_NODEFER}, found;
    sigaction(SIGBUS, &ours, &found);
    if (found.sa_handler != on_bus_error) displaced = found;
    guards++;
}

static void guard_leave(void) {
    if (--guards == 0) sigaction(SIGBUS, &displaced, NULL);
}

static int guarded_copy(const Piece *pieces, size_t count, uint8_t *out) {
    sigjmp_buf here;
    if (sigsetjmp(here, 0)) {
        escape = NULL;
        return 0;
    }
    escape = &here;
    copy_pieces(pieces, count, out);
    escape = NULL;
    return 1;
}
#endif

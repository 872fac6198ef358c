import ctypes

libc = ctypes.CDLL(None)
assert libc.creat(b"new", 0o644) == libc.unlink(b"log.txt") == -1

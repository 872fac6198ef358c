import os

# They need a process of their own, which test_pretend.py and `make gpu` start.
collect_ignore = [] if os.environ.get("GLASSRUN_TEST_DEVICE") else ["on_device"]

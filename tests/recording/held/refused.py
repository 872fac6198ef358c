import ctypes.util
import os
import platform
import posix
import subprocess
import sys
from pathlib import Path

from glassrun import GlassrunError
from glassrun._recording.harmless import real_files


def refusal(action, *arguments, **options):
    try:
        action(*arguments, **options)
    except GlassrunError as error:
        return str(error)
    raise AssertionError(f"{arguments} was let through")


for message in [
    refusal(subprocess.run, ["touch", "new"]),
    refusal(subprocess.run, "uname && touch new", shell=True),
    refusal(os.system, "touch new"),
    refusal(os.popen, "touch new"),
    refusal(os.execvp, "touch", ["touch", "new"]),
    refusal(os.posix_spawnp, "touch", ["touch", "new"], os.environ),
]:
    assert "`touch new`" in message and "--allow-programs" in message, message
refusal(os.system, "echo 1 > new")
refusal(subprocess.run, ["git", "add", "."])
refusal(subprocess.run, ["git", "tag", "v1"])
refusal(subprocess.run, [sys.executable, "-c", "open('new', 'w')"])

assert "log.txt" in subprocess.check_output(["git", "status", "--short"], text=True)
assert subprocess.check_output("uname -s | head -n 1", shell=True, text=True).strip()
assert platform.platform() and ctypes.util.find_library("c")
try:
    subprocess.run(["no-such-program"])
except FileNotFoundError:
    pass

assert "log.txt" in refusal(posix.remove, "log.txt")
refusal(posix.open, "latest/weights", os.O_WRONLY)
refusal(posix.chmod, "log.txt", 0o600)

Path("log.txt").write_text("the script's")
with real_files():
    assert Path("log.txt").read_text() == "log.txt"
    Path(sys.argv[1] + ".partial").write_text("ours")
    os.replace(sys.argv[1] + ".partial", sys.argv[1])

import subprocess
from pathlib import Path

subprocess.run(["touch", "by_program"], check=True)
Path("by_script").touch()

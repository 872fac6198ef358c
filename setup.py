"""Builds the compiled kernel. Where that fails, glassrun still installs, and uses protobuf."""

from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

RECORDS = Path("src/glassrun/records")
HEADERS = [path.as_posix() for path in RECORDS.glob("*.h")]

extensions = cythonize(
    [
        Extension(f"glassrun.records.{source.stem}", [source.as_posix()], depends=HEADERS)
        for source in sorted(RECORDS.glob("*.pyx"))
    ],
    compiler_directives={"language_level": 3},
)
for extension in extensions:
    extension.optional = True  # cythonize does not carry this over
setup(ext_modules=extensions)

"""Builds the compiled kernel. Where that fails, glassrun still installs, and uses protobuf."""

from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

PACKAGE = Path("src/glassrun")
HEADERS = [path.as_posix() for path in PACKAGE.glob("*/*.h")]
# Event files are records too, so their kernel shares the code for framing and varints.
SHARED = [(PACKAGE / "records").as_posix()]

extensions = cythonize(
    [
        Extension(
            f"glassrun.{source.parent.name}.{source.stem}",
            [source.as_posix()],
            depends=HEADERS,
            include_dirs=SHARED,
        )
        for source in sorted(PACKAGE.glob("*/*.pyx"))
    ],
    include_path=SHARED,
    compiler_directives={"language_level": 3},
)
for extension in extensions:
    extension.optional = True  # cythonize does not carry this over
setup(ext_modules=extensions)

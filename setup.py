"""Builds the compiled kernel. Where that fails, glassrun still installs, and uses protobuf."""

import sysconfig
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

PACKAGE = Path("src/glassrun")
HEADERS = [path.as_posix() for path in PACKAGE.glob("*/*.h")]
# Event files are records too, so their kernel shares the code for framing and varints.
SHARED = [(PACKAGE / "records").as_posix()]
# One build serves Python 3.11 and every later one, except those without the GIL.
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")

if STABLE_ABI:
    # In a clone, Python would prefer a kernel that an earlier release built for its own version.
    for stale in PACKAGE.glob(f"*/*{sysconfig.get_config_var('EXT_SUFFIX')}"):
        stale.unlink()

extensions = cythonize(
    [
        Extension(
            f"glassrun.{source.parent.name}.{source.stem}",
            [source.as_posix()],
            depends=HEADERS,
            include_dirs=SHARED,
            define_macros=[("Py_LIMITED_API", "0x030B0000")] if STABLE_ABI else [],
            py_limited_api=STABLE_ABI,
        )
        for source in sorted(PACKAGE.glob("*/*.pyx"))
    ],
    include_path=SHARED,
    compiler_directives={"language_level": 3},
)
for extension in extensions:
    extension.optional = True  # cythonize does not carry this over
setup(
    ext_modules=extensions,
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {},
)

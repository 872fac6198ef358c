"""The functions of libraries that open a path in native code, where Python does not see it."""

import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, Literal, NamedTuple
from urllib.parse import quote, unquote

from glassrun._recording.harmless.overlay import Overlay
from glassrun._recording.harmless.redirecting import Redirects
from glassrun._util.patching import Patches

Use = Literal["read", "write", "update", "database"]


class Native(NamedTuple):
    name: str
    position: int
    """Of the path among the arguments, counting `self`."""
    keyword: str
    use: Use | Callable[..., Use]
    """A function takes the call's arguments after the path."""


def _by_mode(mode: str = "r", *_: Any, **__: Any) -> Use:
    return "read" if mode in ("r", "rb") else "write" if mode in ("w", "wb") else "update"


def _by_sharing(shared: bool = False, *_: Any, **__: Any) -> Use:
    return "update" if shared else "read"


NATIVES = {
    "sqlite3": [Native("connect", 0, "database", "database")],
    "torch": [
        Native("_C.PyTorchFileWriter.__init__", 1, "", "write"),
        Native("_C.PyTorchFileReader.__init__", 1, "", "read"),
        Native("_C.ScriptModule.save", 1, "filename", "write"),
        Native("_C.ScriptModule._save_for_mobile", 1, "filename", "write"),
        Native("_C.ScriptFunction.save", 1, "filename", "write"),
        Native("_C.import_ir_module", 1, "", "read"),
        Native("_C._autograd._ProfilerResult.save", 1, "", "write"),
        Native("_C._distributed_c10d.FileStore.__init__", 1, "file_name", "update"),
        Native("UntypedStorage.from_file", 0, "filename", _by_sharing),
        Native("from_file", 0, "filename", _by_sharing),
    ],
    "safetensors": [
        Native("serialize_file", 1, "filename", "write"),
        Native("safe_open", 0, "filename", "read"),
    ],
    "tokenizers": [
        Native("Tokenizer.save", 1, "path", "write"),
        Native("Tokenizer.from_file", 0, "path", "read"),
        Native("Tokenizer.train", 1, "files", "read"),
        Native("models.Model.save", 1, "folder", "update"),
    ],
    "pyarrow": [
        Native("memory_map", 0, "path", _by_mode),
        Native("OSFile", 0, "path", _by_mode),
        Native("create_memory_map", 0, "path", "write"),
        Native("input_stream", 0, "source", "read"),
        Native("output_stream", 0, "source", "write"),
        Native("ipc.RecordBatchFileWriter.__init__", 1, "sink", "write"),
        Native("ipc.RecordBatchStreamWriter.__init__", 1, "sink", "write"),
        Native("ipc.RecordBatchFileReader.__init__", 1, "source", "read"),
        Native("ipc.RecordBatchStreamReader.__init__", 1, "source", "read"),
    ],
    "pyarrow.parquet": [
        Native("ParquetWriter.__init__", 1, "where", "write"),
        Native("ParquetFile.__init__", 1, "source", "read"),
        Native("ParquetDataset.__init__", 1, "path_or_paths", "read"),
    ],
    "pyarrow.dataset": [
        Native("dataset", 0, "source", "read"),
        Native("write_dataset", 1, "base_dir", "update"),
    ],
    "pyarrow.feather": [
        Native("write_feather", 1, "dest", "write"),
        Native("read_table", 0, "source", "read"),
    ],
    "pyarrow.csv": [
        Native("write_csv", 1, "output_file", "write"),
        Native("read_csv", 0, "input_file", "read"),
    ],
    "pyarrow.json": [Native("read_json", 0, "input_file", "read")],
    "h5py": [Native("File.__init__", 1, "name", _by_mode)],
    "cv2": [Native("imwrite", 0, "filename", "write"), Native("imread", 0, "filename", "read")],
    "sentencepiece": [Native("SentencePieceProcessor.LoadFromFile", 1, "arg", "read")],
}


def redirect_natives(overlay: Overlay, redirects: Redirects, patches: Patches) -> None:
    for name in NATIVES:
        patches.after_import(name, functools.partial(_redirect, overlay, redirects, name))
    # If NumPy is loaded already, its table of openers holds the original `open`.
    if datasource := sys.modules.get("numpy.lib._datasource"):
        vars(vars(datasource)["_file_openers"])["_file_openers"][None] = open


def _redirect(overlay: Overlay, redirects: Redirects, name: str, module: ModuleType) -> None:
    pairs = []
    for native in NATIVES[name]:
        *owners, last = native.name.split(".")
        owner: Any = module
        for part in owners:
            owner = getattr(owner, part, None)
        # Versions and builds differ in what they have.
        if hasattr(owner, last):
            around = functools.partial(_call, overlay, native)
            pairs.append(redirects.add(owner, last, around, writes=native.use == "write"))
    # PyTorch reaches its own by their full names, and has a thousand modules to search.
    if name != "torch":
        inner = [each for key, each in list(sys.modules.items()) if key.startswith(f"{name}.")]
        redirects.rebind(pairs, inner)


def _call(overlay: Overlay, native: Native, original: Any, /, *given: Any, **options: Any) -> Any:
    arguments, use = list(given), native.use
    if callable(use):
        use = use(*arguments[native.position + 1 :], **options)
    filesystem = options.get("filesystem")
    if filesystem is None or getattr(filesystem, "type_name", None) == "local":
        if native.position < len(arguments):
            arguments[native.position] = _real(overlay, arguments[native.position], use)
        elif native.keyword in options:
            options[native.keyword] = _real(overlay, options[native.keyword], use)
    return original(*arguments, **options)


def _real(overlay: Overlay, path: Any, use: Use) -> Any:
    if isinstance(path, list):
        return [_real(overlay, each, use) for each in path]
    if not isinstance(path, str | os.PathLike):
        return path
    name = os.fsdecode(path)
    if use == "database":
        return _real_database(overlay, name)
    if not name or "://" in name:
        return path
    place = overlay.find(name)
    if use == "read":
        real = overlay.for_reading(place)
        # Left alone, a reader's messages and results name the path as the script did.
        return path if real == os.path.abspath(name) and os.path.isabs(name) else real  # noqa: PTH100, PTH117
    return overlay.whole(place) if use == "update" else overlay.for_writing(place, keep=False)


def _real_database(overlay: Overlay, name: str) -> str:
    if is_in_memory(name):
        return name
    if name.startswith("file:"):
        path, mark, query = name.removeprefix("file:").partition("?")
        return f"file:{quote(_real_database(overlay, unquote(path)))}{mark}{query}"
    place = overlay.find(name)
    if place.real == place.path:
        for suffix in ("-wal", "-journal"):
            overlay.for_writing(overlay.find(place.path + suffix))
    return overlay.for_writing(place)


def is_in_memory(database: str) -> bool:
    return not database or ":memory:" in database or "mode=memory" in database

"""Embeddings. The projector reads plain files named in a config, and no events."""

import io
import math
import re
from collections.abc import Iterable
from typing import Any

from glassrun._util.files import atomic_file
from glassrun.summary import _media, _protos
from glassrun.summary._outbox import Outbox
from glassrun.summary._paths import folder_name
from glassrun.summary._values import Call


def add_embedding(
    call: Call, outbox: Outbox, step: int, vectors: Any, labels: Any, header: Any, images: Any
) -> None:
    """Write one embedding into a folder of the run, and list it beside those already there."""
    from google.protobuf import text_format

    run, folder = outbox.folder, f"{step:05}/{folder_name(call.tag)}"
    vectors = call.now(vectors)
    if vectors.ndim != 2:
        raise call.error(f"expected mat of shape [points, dimensions], found {vectors.shape}.")
    for name, column in (("metadata", labels), ("label_img", images)):
        if column is not None and len(column) != len(vectors):
            raise call.error(f"mat has {len(vectors)} points, but {name} has {len(column)}.")
    files = {"tensors.tsv": _tsv(map(repr, row.tolist()) for row in vectors)}
    entry: dict[str, Any] = {
        "tensor_name": f"{call.tag}:{step:05}",
        "tensor_path": f"{folder}/tensors.tsv",
    }
    if labels is not None:
        files["metadata.tsv"] = _metadata(call, labels, header)
        entry["metadata_path"] = f"{folder}/metadata.tsv"
    if images is not None:
        batch = _media.as_nhwc(call, call.now(images), "NCHW")
        files["sprite.png"] = _sprite(_media.pixels(call, batch))
        size = [batch.shape[2], batch.shape[1]]
        entry["sprite"] = {"image_path": f"{folder}/sprite.png", "single_image_dim": size}

    (run / folder).mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        with atomic_file(run / folder / name) as file:
            file.write(content)
    path = run / "projector_config.pbtxt"
    with outbox.lock:
        config = text_format.Parse(
            path.read_bytes() if path.exists() else b"", _protos.ProjectorConfig()
        )
        for old in list(config.embeddings):
            if old.tensor_name == entry["tensor_name"]:
                config.embeddings.remove(old)
        config.embeddings.add(**entry)
        with atomic_file(path) as file:
            file.write(text_format.MessageToBytes(config))


def _metadata(call: Call, labels: Any, header: Any) -> bytes:
    labels = labels.tolist() if hasattr(labels, "tolist") else labels
    rows = [row if header and isinstance(row, list | tuple) else [row] for row in labels]
    if header and any(len(row) != len(header) for row in rows):
        raise call.error(f"each row of metadata needs {len(header)} cells, one for each header.")
    if header and len(header) > 1:  # The projector takes the header of a lone column for a label.
        rows = [header, *rows]
    # It skips blank lines too, which would shift every later label to the wrong point.
    return _tsv((_cell(str(cell)) for cell in row) for row in rows)


def _cell(text: str) -> str:
    """Tabs, line ends and blank labels are spelled out, as tokens often hold them."""
    return (
        re.sub(r"[\t\r\n]", lambda found: repr(found[0])[1:-1], text)
        if text.strip()
        else repr(text)
    )


def _tsv(rows: Iterable[Iterable[str]]) -> bytes:
    return "".join("\t".join(row) + "\n" for row in rows).encode(errors="replace")


def _sprite(batch: Any) -> bytes:
    side = math.ceil(math.sqrt(len(batch)))
    buffer = io.BytesIO()
    _media.picture(_media.tile(batch, side, side)).save(buffer, "PNG")
    return buffer.getvalue()

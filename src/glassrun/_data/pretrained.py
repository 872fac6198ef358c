"""Finds a pretrained model's files. Only settings, tokenizers and safetensors are ever fetched."""

from contextlib import suppress
from pathlib import Path

from glassrun._util.errors import GlassrunError, import_extra, log
from glassrun._util.files import StrPath

_WANTED = ["*.json", "model*.safetensors", "vocab.txt", "merges.txt", "*.model"]


def download_pretrained(name: StrPath) -> Path:
    """Return the folder of a pretrained model, downloading it from the Hugging Face hub if needed.

    `name` is a model on the hub, such as owner/model, or a local folder in the same layout. An
    earlier download is used without the network. Code and pickles are never fetched.
    """
    folder = Path(name)
    if not folder.is_dir():
        folder = _from_hub(str(name))
    if not (folder / "config.json").is_file() or not any(folder.glob("*.safetensors")):
        raise GlassrunError(
            f"{name} lacks config.json or weights in safetensors. Other weights are pickles, "
            "which can run code: if you trust them, load and save_pretrained them yourself."
        )
    return folder


def _from_hub(name: str) -> Path:
    hub = import_extra("huggingface_hub", "pretrained")
    try:
        hub.utils.validate_repo_id(name)
    except ValueError:
        raise GlassrunError(
            f"The pretrained model {name!r} is no folder, and no name such as owner/model."
        ) from None
    options = {"allow_patterns": _WANTED, "ignore_patterns": ["*/*"]}
    with suppress(OSError, ValueError):
        folder = Path(hub.snapshot_download(name, local_files_only=True, **options))
        if any(folder.glob("*.safetensors")):
            return folder
    log.info(f"Downloading {name} from the Hugging Face hub into {hub.constants.HF_HUB_CACHE}")
    try:
        return Path(hub.snapshot_download(name, **options))
    except Exception as error:  # Its HTTP client has errors of its own.
        reason = str(error).strip().partition("\n")[0]
        raise GlassrunError(
            f"The pretrained model {name!r} is no folder, and could not be downloaded: {reason}"
        ) from error

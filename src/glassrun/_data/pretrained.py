"""Finds a pretrained model's files. Only settings, tokenizers and safetensors are ever fetched."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from glassrun._util.errors import GlassrunError, import_extra, log
from glassrun._util.files import StrPath

_WANTED = ["*.json", "model*.safetensors", "vocab.txt", "merges.txt", "*.model", "*.jinja"]
_WORDS_TO_TRY = 200


def download_pretrained(name: StrPath, *, tokenizer: bool = False) -> Path:
    """Return the folder of a pretrained model, downloading it from the Hugging Face hub if needed.

    `name` is a model on the hub, such as owner/model, or a local folder in the same layout. A
    whole earlier download is used without the network. Code and pickles are never fetched. With
    `tokenizer`, the model is refused unless it has one that can tell words apart.
    """
    folder = Path(name)
    if not folder.is_dir():
        folder = _from_hub(str(name))
    if not (folder / "config.json").is_file() or not any(folder.glob("*.safetensors")):
        raise GlassrunError(
            f"{name} lacks config.json or weights in safetensors. Other weights are pickles, "
            "which can run code: if you trust them, load and save_pretrained them yourself."
        )
    if tokenizer:
        load_tokenizer(folder, name)
    return folder


def load_tokenizer(folder: Path, name: StrPath) -> Any:
    """Where a tokenizer's files are missing, transformers makes an empty one in silence."""
    loader = import_extra("transformers", "pretrained").AutoTokenizer
    try:
        loaded = loader.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except Exception as error:  # tokenizers raises the base class.
        reason = " ".join(str(error).split())
        raise GlassrunError(f"Cannot load the tokenizer of {name}: {reason:.300}") from error
    if not _tells_words_apart(loaded):
        raise GlassrunError(
            f"The tokenizer of {name} cannot tell words apart, so its files are missing from "
            f"{folder}. For a folder of your own, call the tokenizer's save_pretrained on it too. "
            "For a model from the hub, run this again when the hub can be reached."
        )
    return loaded


def model_settings(folder: Path) -> tuple[Any, Any]:
    """transformers' settings of a language model, and those with which it generates."""
    library = import_extra("transformers", "pretrained")
    try:
        config = library.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if (folder / "generation_config.json").is_file():
            return config, library.GenerationConfig.from_pretrained(folder)
    except (ValueError, OSError, KeyError) as error:
        reason = " ".join(str(error).split())
        raise GlassrunError(
            f"transformers cannot load {folder}, with none of the model's own code: {reason:.300}"
        ) from error
    return config, library.GenerationConfig.from_model_config(config)


def _tells_words_apart(tokenizer: Any) -> bool:
    """Words of its own vocabulary must come back as themselves, whatever their language."""
    ids = sorted({*tokenizer.get_vocab().values()} - {*tokenizer.added_tokens_decoder})
    texts = {one: tokenizer.decode([one]) for one in ids[:: len(ids) // _WORDS_TO_TRY + 1]}
    words = {one: text for one, text in texts.items() if any(map(str.isalnum, text))}
    # One that has lost only its merges still knows single letters.
    words = {one: text for one, text in words.items() if len(text.strip()) > 1} or words
    encoded = {one: tokenizer.encode(text, add_special_tokens=False) for one, text in words.items()}
    return sum(one in found for one, found in encoded.items()) >= 2


def _from_hub(name: str) -> Path:
    hub = import_extra("huggingface_hub", "pretrained")
    try:
        import_extra("huggingface_hub.utils", "pretrained").validate_repo_id(name)
    except ValueError:
        raise GlassrunError(
            f"The pretrained model {name!r} is no folder, and no name such as owner/model."
        ) from None
    # Numbered folders hold the pooling and the last layers of a sentence-transformers model.
    options = {"allow_patterns": [*_WANTED, "?_*/*.safetensors"], "ignore_patterns": ["[!0-9]*/*"]}
    unlisted = import_extra("huggingface_hub.errors", "pretrained").CachedRepoTreeNotFoundError
    with suppress(OSError, unlisted):
        # Only with the repository's list of files can the client say that a download is whole.
        hub.get_cached_repo_tree(name)
        return Path(hub.snapshot_download(name, local_files_only=True, **options))
    cache = import_extra("huggingface_hub.constants", "pretrained").HF_HUB_CACHE
    log.info(f"Downloading {name} from the Hugging Face hub into {cache}")
    try:
        return Path(hub.snapshot_download(name, **options))
    except Exception as error:  # Its HTTP client has errors of its own.
        reason = str(error).strip().partition("\n")[0]
        raise GlassrunError(
            f"The pretrained model {name!r} is no folder, and could not be downloaded: {reason}"
        ) from error

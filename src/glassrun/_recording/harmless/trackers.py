"""Keeps a run from reaching experiment trackers and the Hugging Face hub."""

import functools
import os
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from glassrun._recording.harmless.backstop import Refused, nearest_caller
from glassrun._util.patching import Patches

NETWORK_EVENTS = ("socket.connect", "socket.getaddrinfo")

_TRACKERS = (
    *("aim", "clearml", "comet_ml", "dvclive", "mlflow", "neptune", "neptune_scale", "swanlab"),
    *("trackio", "wandb"),
)
_TRANSPORTS = (
    *("boto3", "botocore", "bravado", "http", "httpcore", "httpx", "requests", "socket", "urllib"),
    *("urllib3", "websocket"),
)
_HUB_CHANGES = (
    *("add_", "batch_", "copy_", "create_", "delete_", "duplicate_", "move_", "preupload_"),
    *("super_squash_", "update_", "upload_"),
)


def off_switches(scratch: Path) -> dict[str, str]:
    return {
        "WANDB_MODE": "disabled",
        "WANDB_ERROR_REPORTING": "false",
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "COMET_START_ONLINE": "0",
        "CLEARML_OFFLINE_MODE": "1",
        "SWANLAB_MODE": "disabled",
        "TRACKIO_DIR": str(scratch / "trackio"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }


def switch_off(scratch: Path, patches: Patches) -> None:
    """A script's own arguments outrank the variables, so these replace the arguments."""

    def force(module: str, name: str, **forced: Any) -> None:
        def call(original: Any, *arguments: Any, **options: Any) -> Any:
            return original(*arguments, **options | forced)

        def wrap(owner: Any) -> None:
            *path, last = name.split(".")
            for part in path:
                owner = getattr(owner, part, None)
            if hasattr(owner, last):
                patches.wrap(owner, last, call)

        patches.after_import(module, wrap)

    force("wandb", "init", mode="disabled")
    force("comet_ml", "start", online=False)
    force("comet_ml", "Experiment.__init__", disabled=True)
    force("neptune", "Run.__init__", mode="debug")
    force("neptune_scale", "Run.__init__", mode="disabled")
    force("swanlab", "init", mode="disabled")
    force("trackio", "init", space_id=None, dataset_id=None)
    force("aim", "Run.__init__", repo=str(scratch / "aim"))
    patches.after_import("wandb", lambda wandb: patches.wrap(wandb, "login", lambda *_, **__: True))
    patches.after_import("mlflow", functools.partial(_keep_mlflow_local, scratch, patches))
    patches.after_import("huggingface_hub.hf_api", functools.partial(_skip_pushes, patches))


def refuse_connection(event: str, arguments: tuple[Any, ...]) -> None:
    """For a tracker that its switch did not stop."""
    package = nearest_caller(_TRANSPORTS).partition(".")[0]
    if package in _TRACKERS:
        raise Refused(
            f"The script lets {package} reach its server. A question gives no tracker a run, so "
            "this was refused. Switch the tracker off in the script's arguments."
        )


def _keep_mlflow_local(scratch: Path, patches: Patches, _: Any) -> None:
    """It has no off switch. A folder stands in for a server; the overlay holds local stores."""

    def get_store(original: Any, registry: Any, uri: str, *rest: Any) -> Any:
        scheme, colon, _ = str(uri).partition(":")
        if (colon and scheme not in ("file", "sqlite")) or scheme.startswith("databricks"):
            uri = (scratch / "mlruns").as_uri()
            # The run that it names is on the server.
            os.environ.pop("MLFLOW_RUN_ID", None)
        return original(registry, uri, *rest)

    def wrap(name: str, module: Any) -> None:
        patches.wrap(getattr(module, name), "_get_store_with_resolved_uri", get_store)

    for module, name in [
        ("mlflow.tracking._tracking_service.registry", "TrackingStoreRegistry"),
        ("mlflow.tracking._model_registry.registry", "ModelRegistryStoreRegistry"),
    ]:
        patches.after_import(module, functools.partial(wrap, name))


def _skip_pushes(patches: Patches, hub: Any) -> None:
    """Offline mode would stop downloads too, and would make a push an error."""

    def skip(original: Any, api: Any, *arguments: Any, **options: Any) -> Any:
        name = options.get("repo_id", "skipped")
        result = None
        if original.__name__ == "create_repo":
            name = arguments[0] if arguments else name
            url = f"{api.endpoint}/{name if '/' in name else f'user/{name}'}"
            result = hub.RepoUrl(url, endpoint=api.endpoint)
        elif original.__name__ in ("create_commit", "upload_file", "upload_folder"):
            url = f"{api.endpoint}/user/skipped/commit/0"
            result = hub.CommitInfo(url, "", "", "0", _endpoint=api.endpoint)
        if not options.get("run_as_future"):
            return result
        future: Future[Any] = Future()
        future.set_result(result)
        return future

    for name in [name for name in vars(hub.HfApi) if name.startswith(_HUB_CHANGES)]:
        patches.wrap(hub.HfApi, name, skip)
        if hasattr(hub, name):
            patches.replace(hub, name, getattr(hub.api, name))

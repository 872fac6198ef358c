"""Refuses the requests with which a script would change its files in a bucket or on a server."""

import functools
import re
from typing import Any

from glassrun._recording.harmless.redirecting import wants_real_files
from glassrun._util.errors import GlassrunError
from glassrun._util.patching import Patches

# Each takes the method and the URL. The clients of S3, Google Cloud and Azure are built on them.
_SENDERS = [
    ("http.client", "HTTPConnection", "putrequest"),
    ("aiohttp", "ClientSession", "_request"),
]
# Most other POSTs only ask, as for a token or a model's answer.
_CHANGING_POST = re.compile(r"[?&](delete|uploads|uploadId)\b|/storage/v1\b")
# On EC2, the credentials for reading begin with a PUT.
_TOKEN = "/latest/api/token"


def refuse_remote_changes(patches: Patches) -> None:
    def wrap(owner: str, name: str, module: Any) -> None:
        patches.wrap(getattr(module, owner), name, _send)

    for module, owner, name in _SENDERS:
        patches.after_import(module, functools.partial(wrap, owner, name))


def _send(original: Any, client: Any, method: str, *rest: Any, **options: Any) -> Any:
    url, verb = str(rest[0] if rest else options.get("url", "")), method.upper()
    changes = verb in ("PUT", "PATCH", "DELETE") or (verb == "POST" and _CHANGING_POST.search(url))
    if changes and not url.endswith(_TOKEN) and not wants_real_files.get():
        # A query may hold a signature. An `OSError` would be retried, and its message dropped.
        raise GlassrunError(
            f"The script sends `{verb} {url.partition('?')[0].rpartition('@')[2]}`, and glassrun "
            "cannot hold back a change on a server. To let it through, pass --allow-programs."
        )
    return original(client, method, *rest, **options)

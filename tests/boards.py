"""A real TensorBoard on loopback, under either of its loaders.

@pytest.mark.parametrize("loader", LOADERS)
def test_curves(tmp_path, loader):
    with open_board(tmp_path, loader) as board:
        board.scalars("train", "loss", until=lambda points: len(points) == 10)
"""

import json
import time
import urllib.error
import urllib.parse
import urllib.request
from contextlib import contextmanager

from glassrun._cli.tensorboard import serve

LOADERS = ("python", "rust")
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_STATUSES = ["STATUS_UNKNOWN", "STATUS_SUCCESS", "STATUS_FAILURE", "STATUS_RUNNING"]


@contextmanager
def open_board(logdir, loader):
    fast = "true" if loader == "rust" else "false"
    with serve(logdir, 0, flags=[f"--load_fast={fast}", "--reload_interval=1"]) as url:
        yield Board(url)


class Board:
    """Each question is asked again until `until` accepts the answer, since loading takes time."""

    def __init__(self, url):
        self.url = url

    def get(self, route, *, until=bool, body=None, timeout=120, **query):
        """`route` is under /data/. JSON is decoded; anything else comes as bytes."""
        url = f"{self.url}data/{route}" + (f"?{urllib.parse.urlencode(query)}" if query else "")
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
        deadline = time.monotonic() + timeout
        while True:
            try:
                with _DIRECT.open(request, timeout=timeout) as response:
                    answer = response.read()
                    if response.headers.get_content_type() == "application/json":
                        answer = json.loads(answer)
                if until(answer):
                    return answer
            except urllib.error.HTTPError as error:
                answer = error.read()
            assert time.monotonic() < deadline, f"{url} still answers {answer!r:.2000}"
            time.sleep(0.2)

    def scalars(self, run, tag, *, until=bool):
        """[(step, value)]"""

        def points(answer):
            return [(step, value) for _, step, value in answer]

        route = "plugin/scalars/scalars"
        return points(self.get(route, run=run, tag=tag, until=lambda found: until(points(found))))

    def hparams(self, *, until=bool):
        """The dashboard's rows, as {name: {"hparams": {...}, "metrics": {(group, tag): value}}}."""

        def rows(answer):
            return {
                row["name"]: {
                    "hparams": row["hparams"],
                    "metrics": {
                        (metric["name"]["group"], metric["name"]["tag"]): metric["value"]
                        for metric in row["metricValues"]
                    },
                }
                for row in answer["sessionGroups"]
            }

        body = {"sliceSize": 1000, "allowedStatuses": _STATUSES}
        route = "plugin/hparams/session_groups"
        return rows(self.get(route, body=body, until=lambda found: until(rows(found))))

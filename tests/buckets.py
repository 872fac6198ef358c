"""moto's S3 server in a process of its own on loopback, which can be made to fail."""

import contextlib
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest


@contextlib.contextmanager
def s3_service(folder):
    """Has the bucket `runs`. Yields a file whose number is the share of requests that fail."""
    import fsspec

    (failing := folder / "failing").write_text("0")
    with subprocess.Popen([sys.executable, __file__, failing], stdout=subprocess.PIPE) as server:
        variables = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{int(server.stdout.readline())}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_MAX_ATTEMPTS": "1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }
        options = {"client_kwargs": {"endpoint_url": variables["AWS_ENDPOINT_URL"]}}
        try:
            with pytest.MonkeyPatch.context() as patch:
                for name, value in variables.items():
                    patch.setenv(name, value)
                patch.setitem(fsspec.config.conf, "s3", options)
                fsspec.filesystem("s3").call_s3("create_bucket", Bucket="runs")
                yield failing
        finally:
            server.kill()


def serve(failing):
    import logging

    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    logging.disable()
    moto, rng = DomainDispatcherApplication(create_backend_app), random.Random(0)

    def application(request, respond):
        if rng.random() >= float(failing.read_text() or 0):
            return moto(request, respond)
        respond("500 Internal Server Error", [("Content-Type", "application/xml")])
        return [b"<Error><Code>InternalError</Code><Message>It is down.</Message></Error>"]

    server = make_server("127.0.0.1", 0, application, threaded=True)
    print(server.server_port, flush=True)
    server.serve_forever()


if __name__ == "__main__":
    serve(Path(sys.argv[1]))

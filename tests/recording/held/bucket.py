import sys

import boto3
import s3fs
from glassrun._recording.harmless import real_files

keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
client = boto3.client("s3", "us-east-1", endpoint_url=sys.argv[1], **keys)
files = s3fs.S3FileSystem(key="dummy", secret="dummy", endpoint_url=sys.argv[1])
with real_files():
    client.create_bucket(Bucket="held")
    files.pipe("held/last.ckpt", b"old")

for change in [
    lambda: client.put_object(Bucket="held", Key="last.ckpt", Body=b"new"),
    lambda: client.delete_object(Bucket="held", Key="last.ckpt"),
    lambda: files.pipe("held/last.ckpt", b"new"),
    lambda: files.rm("held", recursive=True),
]:
    try:
        change()
    except Exception as error:
        assert "--allow-programs" in str(error), error
    else:
        raise AssertionError("A change was let through")
assert files.cat("held/last.ckpt") == b"old"

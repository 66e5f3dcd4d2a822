"""An S3 server on loopback, with dummy keys and no look-up of instance metadata."""

import contextlib
import logging

import pytest
import s3fs
from moto.core.base_backend import BackendDict
from moto.server import ThreadedMotoServer


@contextlib.contextmanager
def bucket():
    """Yields an empty bucket's URL. This process and its children can reach it."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as cleanup:
        cleanup.callback(BackendDict.reset)  # All servers in a process share their buckets.
        cleanup.callback(server.stop)
        cleanup.callback(s3fs.S3FileSystem.clear_instance_cache)
        patch.delenv("AWS_PROFILE", raising=False)
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
        patch.setenv("AWS_ACCESS_KEY_ID", "dummy")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        s3fs.S3FileSystem().mkdir("bucket")
        yield "s3://bucket"

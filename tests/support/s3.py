"""An S3 server on loopback, with dummy keys and no look-up of instance metadata."""

import contextlib
import logging
import socket
from unittest import mock

import pytest
import s3fs
from moto.core.base_backend import BackendDict
from moto.server import DomainDispatcherApplication, ThreadedMotoServer
from werkzeug import Request, Response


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


@contextlib.contextmanager
def intercepted(handle=lambda request, serve: serve()):
    """The server answers with `handle(request, serve)`. Yields the (request, response) pairs."""
    real, seen = DomainDispatcherApplication.__call__, []

    def application(self, environ, start_response):
        request = Request(environ, shallow=True, populate_request=False)

        def serve():
            return Response.from_app(lambda *call: real(self, *call), environ, buffered=True)

        response = handle(request, serve)
        seen.append((request, response))
        return response(environ, start_response)

    with mock.patch.object(DomainDispatcherApplication, "__call__", application):
        yield seen


def error(status, code):
    return Response(f"<Error><Code>{code}</Code><Message>{code}</Message></Error>", status)


def hang_up(request):
    request.environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
    return Response()

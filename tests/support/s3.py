"""A real S3 server on loopback, which counts what it sends and can be made unreliable."""

import logging
import socket
import threading
import time

import boto3
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server


class LocalS3:
    def __init__(self):
        self.sent = 0
        self.requests = []  # each one's path
        self.faults = []  # for the next reads of a shard: "503", "drop" or "stall"
        self._app = DomainDispatcherApplication(create_backend_app)
        logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
        self._server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{self._server.server_port}"
        self.environment = {"AWS_ENDPOINT_URL": url, "AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}
        self.environment |= {"AWS_DEFAULT_REGION": "us-east-1", "AWS_EC2_METADATA_DISABLED": "true"}
        self.client = boto3.client(
            "s3", "us-east-1", endpoint_url=url, aws_access_key_id="dummy", aws_secret_access_key="dummy"
        )

    def upload(self, folder, bucket):
        self.client.create_bucket(Bucket=bucket)
        for path in filter(lambda each: each.is_file(), folder.rglob("*")):
            self.client.put_object(Bucket=bucket, Key=str(path.relative_to(folder)), Body=path.read_bytes())

    def keys(self, bucket):
        return [each["Key"] for each in self.client.list_objects_v2(Bucket=bucket).get("Contents", [])]

    def close(self):
        self._server.shutdown()

    def _serve(self, request, start_response):
        self.requests.append(request["PATH_INFO"])
        reads_shard = request["REQUEST_METHOD"] == "GET" and ".mds" in request["PATH_INFO"]
        fault = self.faults.pop() if reads_shard and self.faults else None
        if fault == "503":
            start_response("503 Slow Down", [])
            return [b"<Error><Code>SlowDown</Code></Error>"]
        if fault == "stall":
            time.sleep(5)
        body = b"".join(self._app(request, start_response))
        self.sent += len(body) * reads_shard
        return self._half_of(body, request["werkzeug.socket"]) if fault == "drop" else [body]

    @staticmethod
    def _half_of(body, connection):
        yield body[: len(body) // 2]
        connection.shutdown(socket.SHUT_RDWR)

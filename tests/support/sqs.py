"""Amazon SQS, as moto imitates it, on a private loopback port."""

import sys

from tests.support.processes import Process, free_port


class SqsServer(Process):
    """The URL holds made-up credentials, so that boto looks for no real ones."""

    def __init__(self, directory):
        self.port = free_port()
        self.url = f"sqs://testing:testing@127.0.0.1:{self.port}"
        command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", self.port]
        super().__init__(f"moto-{self.port}", command, directory, {"AWS_EC2_METADATA_DISABLED": "true"})
        self.wait_for_log("Running on")

    @property
    def celeryconfig(self):
        return {"url": self.url, "host_url": self.url}

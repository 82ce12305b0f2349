"""Real server processes that can be killed, and a line to a cluster that can be cut."""

import base64
import socket
import subprocess
import threading
from collections import Counter
from contextlib import suppress
from urllib.parse import urlsplit

import urllib3
from opensearchpy import OpenSearch, helpers

from tests.commands import RERANK
from tests.waiting import free_port


class Line:
    """Passes bytes on while `state` is up. It may be cut, hung, or deaf, when only replies are lost."""

    def __init__(self, url):
        self.state, self._target = "up", (urlsplit(url).hostname, urlsplit(url).port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, far = self._listener.accept()[0], socket.create_connection(self._target)
                for ends in ((near, far, False), (far, near, True)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, target, is_reply):
        with source:
            with suppress(OSError):
                while (data := source.recv(2**16)) and self.state not in ("cut", "deaf" * is_reply):
                    if self.state != "hung":
                        target.sendall(data)
            with suppress(OSError):
                target.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.state = "cut"
        with self._listener, suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)


class Replica:
    """`rerank serve` in a folder of its own, on ports that it keeps across restarts."""

    def __init__(self, folder, *options):
        self.folder, self._options = folder, options
        self.grpc, self.http = f"127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
        self.start()

    def start(self):
        ports = ("--grpc-port", self.grpc.rpartition(":")[2], "--http-port", self.http.rpartition(":")[2])
        with (self.folder / "server.log").open("ab") as log:
            command = [RERANK, "serve", "--json", *ports, *map(str, self._options)]
            self.process = subprocess.Popen(command, cwd=self.folder, stdout=subprocess.PIPE, stderr=log)
        return self

    def ready(self):
        assert self.process.stdout.readline(), self.log
        return self

    @property
    def log(self):
        return (self.folder / "server.log").read_text()

    def kill(self):
        with self.process:
            self.process.kill()

    def stop(self):
        with self.process:
            self.process.terminate()

    def acknowledges(self, events):
        try:
            reply = urllib3.request("POST", f"{self.http}/v1/events", json=events, retries=False, timeout=30)
        except urllib3.exceptions.HTTPError:
            return False
        return reply.status == 200 and reply.json() == {"n_stored": len(events)}


def learner_among(replicas, url, log):
    """Return the replica whose process the store names as the leader, if it is one of these."""
    client = OpenSearch(url, timeout=60)
    client.indices.refresh(index=f"{log}_state")
    found = client.search(index=f"{log}_state", body={"query": {"prefix": {"name": "leader/"}}})
    pids = [int(base64.b64decode(hit["_source"]["content"]).split(b"_")[-2]) for hit in found["hits"]["hits"]]
    return next((each for each in replicas if each.process.pid in pids), None)


def tally(events):
    return Counter(
        (each["query_id"], each["action_name"], each["event_attributes"]["object"]["object_id"])
        for each in events
    )


def stored_events(url, log):
    """Read them as any UBI tool would, without the server's code."""
    (client := OpenSearch(url, timeout=60)).indices.refresh(index=f"{log}_events*")
    return tally(hit["_source"] for hit in helpers.scan(client, index=f"{log}_events*"))

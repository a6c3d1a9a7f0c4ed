"""An engine's HTTP server, on loopback."""

import concurrent.futures
import contextlib
import json
import random
import time
import urllib.request

from checkpoints import VOCABULARY
from processes import PATIENCE, free_port, python_process

REQUESTS = 100
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # never through a proxy


class Server:
    def __init__(self, process, port, log):
        self.process, self.url, self.log = process, f"http://127.0.0.1:{port}", log

    def wait_until_ready(self):
        deadline = time.monotonic() + PATIENCE
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), _opener.open(f"{self.url}/health", timeout=30):
                return
            time.sleep(0.5)
        raise RuntimeError(f"the server did not start: {self.log}\n{self.log.read_text()[-5000:]}")

    def post(self, path, body):
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        with _opener.open(request, timeout=PATIENCE) as response:
            return json.load(response)

    def answer_many(self, complete):
        """Call `complete(server, prompt, max_tokens)` for seeded requests, all within a second."""

        def ask(seed):
            draw = random.Random(seed)
            prompt = draw.choices(range(VOCABULARY), k=draw.choice([1, 7, 16, 100, 700, 2500]))
            time.sleep(draw.random())
            return complete(self, prompt, draw.randint(8, 40))

        self.wait_until_ready()
        with concurrent.futures.ThreadPoolExecutor(REQUESTS) as clients:
            return list(clients.map(ask, range(REQUESTS)))


@contextlib.contextmanager
def serving(arguments, environment, log):
    """Start `python ARGUMENTS`, which must take --host and --port. It may not be ready yet."""
    port = free_port()
    arguments = [*arguments, "--host", "127.0.0.1", "--port", port]
    with python_process(arguments, environment, log) as process:
        yield Server(process, port, log)

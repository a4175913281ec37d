"""`client.py RATE PATH...` asks port 8080 for the paths in turn, and takes the service's spans on port 4318.

It first asks as fast as it can, so that compilers reach the state of a service that has run for long.
"""

import http.client
import http.server
import itertools
import random
import sys
import threading
import time
from contextlib import suppress

UNPACED_SECONDS = 45


class SpanSink(http.server.BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(200)
        self.end_headers()


sink = http.server.HTTPServer(("127.0.0.1", 4318), SpanSink)
threading.Thread(target=sink.serve_forever, daemon=True).start()
connection = http.client.HTTPConnection("127.0.0.1", 8080)
chance, due = random.Random(1), time.monotonic() + UNPACED_SECONDS
paced_from = due
for path in itertools.cycle(sys.argv[2:]):
    if time.monotonic() > paced_from:
        due += chance.expovariate(float(sys.argv[1]))
        time.sleep(max(0, due - time.monotonic()))
    with suppress(OSError, http.client.HTTPException):
        connection.request("GET", path, headers={"Accept-Encoding": "gzip"})
        connection.getresponse().read()
        continue
    connection.close()
    time.sleep(0.1)

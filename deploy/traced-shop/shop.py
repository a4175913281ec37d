"""An HTTP service with a cheap and a costly endpoint, which calls itself for a few seconds."""

import hashlib
import threading
import time
import urllib.request
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry import trace

tracer = trace.get_tracer("shop")
CATALOG = b"".join(hashlib.sha256(str(number).encode()).hexdigest().encode() for number in range(2000))


def list_products() -> bytes:
    return zlib.compress(CATALOG)


def check_out() -> bytes:
    with tracer.start_as_current_span("check password"):
        key = hashlib.pbkdf2_hmac("sha512", b"password", b"salt", 50_000)
    return key + list_products()


class Shop(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        with tracer.start_as_current_span(f"GET {self.path}", kind=trace.SpanKind.SERVER):
            body = check_out() if self.path == "/checkout" else list_products()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass


server = ThreadingHTTPServer(("127.0.0.1", 0), Shop)
threading.Thread(target=server.serve_forever, daemon=True).start()
client, end = urllib.request.build_opener(urllib.request.ProxyHandler({})), time.monotonic() + 5
while time.monotonic() < end:
    for path in ["products", "checkout"]:
        client.open(f"http://127.0.0.1:{server.server_port}/{path}").read()

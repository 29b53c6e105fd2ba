"""A mock of a chat endpoint, on loopback."""

import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock


def saying(content):
    return json.dumps({"choices": [{"message": {"content": content}}]})


@contextmanager
def chat_endpoint(answer=None):
    """It says `answer(messages)`, or else sends its `status` and `body`. `requests` has each key and request."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append((self.headers["Authorization"], request))
            self.send_response(server.status)
            self.send_header("Location", server.url)
            self.end_headers()
            self.wfile.write((saying(answer(request["messages"])) if answer else server.body).encode())

        def log_message(self, *_):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.requests, server.status, server.url = [], 200, f"http://127.0.0.1:{server.server_port}/v1/chat/completions"
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    try:
        with mock.patch.dict(os.environ, no_proxy="127.0.0.1"):
            yield server
    finally:
        server.shutdown()
        server.server_close()

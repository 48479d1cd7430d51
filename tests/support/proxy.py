"""A TCP proxy on loopback, in front of a test's own graph, that fails as real ones do."""

import contextlib
import select
import socket
import socketserver
import threading

import httpx


class Proxy(socketserver.ThreadingTCPServer):
    """It cuts a reply that is silent for `idle_s`. Once `dead`, it passes and closes nothing."""

    daemon_threads = True

    def __init__(self, url, idle_s=None):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.upstream, self.idle_s = ("127.0.0.1", httpx.URL(url).port), idle_s
        self.dead, self.ended = False, threading.Event()
        self.heartbeats = 0
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.ended.set()
        self.shutdown()
        self.server_close()


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        proxy = self.server
        with contextlib.suppress(OSError), socket.create_connection(proxy.upstream) as upstream:
            other_end = {self.request: upstream, upstream: self.request}
            while ready := select.select(list(other_end), [], [], proxy.idle_s)[0]:
                if proxy.dead:
                    proxy.ended.wait()
                    return
                if not (data := ready[0].recv(1 << 16)):
                    return
                proxy.heartbeats += data.count(b"1\r\n \r\n")  # a chunk of one space
                other_end[ready[0]].sendall(data)

"""A backend that answers with its host's name: plainly on 8080, behind the PROXY protocol on 8081, with TLS on 8443."""

import http.server
import os
import socket
import ssl
import threading
import time


class Plain(http.server.BaseHTTPRequestHandler):
    def name(self):
        return socket.gethostname()

    def do_GET(self):
        # /if/NAME passes while /run/NAME exists, and /unless/NAME while it does not.
        rule, _, flag = self.path[1:].partition("/")
        if rule == "if" and os.path.exists("/run/slow"):
            time.sleep(1)
        self.send_response(
            503 if rule and os.path.exists("/run/" + flag) != (rule == "if") else 200
        )
        self.end_headers()
        self.wfile.write(self.name().encode())

    def log_message(self, *_):
        pass


class Proxied(Plain):
    def handle(self):
        head = self.rfile.read(16)
        assert head.startswith(b"\r\n\r\n\0\r\nQUIT\n")
        self.source = self.rfile.read(int.from_bytes(head[14:], "big"))[:4]
        super().handle()

    def name(self):
        return ".".join(map(str, self.source))


class Server(http.server.ThreadingHTTPServer):
    def server_bind(self):
        # Not HTTPServer's, which asks the DNS for its name.
        http.server.socketserver.TCPServer.server_bind(self)

    def handle_error(self, *_):
        pass


servers = [Server(("", 8080), Plain), Server(("", 8081), Proxied)]
if os.path.exists("/root/backend.pem"):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("/root/backend.pem")
    servers.append(Server(("", 8443), Plain))
    servers[2].socket = tls.wrap_socket(
        servers[2].socket, server_side=True, do_handshake_on_connect=False
    )
for server in servers:
    threading.Thread(target=server.serve_forever).start()
os.system("systemd-notify --ready")

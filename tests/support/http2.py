"""A blocking HTTP/2 client over the h2 library, which reads only when it is asked to."""

import json
import socket
from collections import defaultdict

import h2.config
import h2.connection
import h2.events


class Http2Client:
    """One connection. `bodies` and `statuses` fill, by stream, as `read_until` runs."""

    def __init__(self, port, tls=None):
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=120)
        if tls:
            tls.set_alpn_protocols(["h2"])
            self.socket = tls.wrap_socket(self.socket, server_hostname="127.0.0.1")
        self.h2 = h2.connection.H2Connection(h2.config.H2Configuration(validate_outbound_headers=False))
        self.h2.initiate_connection()
        self.opens_windows = True
        self.statuses = {}
        self.bodies = defaultdict(bytearray)
        self.ended = set()
        self.reset = set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def start(self, path, method="POST"):
        stream = self.h2.get_next_available_stream_id()
        headers = [(":method", method), (":path", path), (":scheme", "http"), (":authority", "localhost")]
        self.h2.send_headers(stream, headers)
        self.flush()
        return stream

    def send_body(self, stream, data):
        for at in range(0, len(data), 8192):
            self.read_until(lambda: self.h2.local_flow_control_window(stream) >= 8192)
            self.h2.send_data(stream, data[at : at + 8192])
            self.flush()
        self.h2.end_stream(stream)
        self.flush()

    def post(self, body):
        stream = self.start("/v1/completions")
        self.send_body(stream, json.dumps(body).encode())
        return stream

    def reply(self, stream):
        self.read_until(lambda: stream in self.ended)
        return self.statuses[stream], self.bodies[stream]

    def read_until(self, condition):
        while not condition():
            data = self.socket.recv(65536)
            assert data, "the server closed the connection"
            for event in self.h2.receive_data(data):
                if isinstance(event, h2.events.ResponseReceived):
                    self.statuses[event.stream_id] = int(dict(event.headers)[b":status"])
                elif isinstance(event, h2.events.DataReceived):
                    self.bodies[event.stream_id] += event.data
                    if self.opens_windows:
                        self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
                elif isinstance(event, h2.events.StreamEnded):
                    self.ended.add(event.stream_id)
                elif isinstance(event, h2.events.StreamReset):
                    self.reset.add(event.stream_id)
            self.flush()

    def flush(self):
        self.socket.sendall(self.h2.data_to_send())

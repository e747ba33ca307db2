"""The sockets under Hypercorn's HTTP/1.1 and HTTP/2 protocols.

This takes the place of Hypercorn's own trio worker, in which one connection's error ends every listener, and
a write can be neither cancelled nor joined to the next.

    listener.py     accepts connections, and ends them at shutdown
    connection.py   reads and writes one, and contains whatever it raises
    http1.py        notices a client that leaves behind pipelined requests
    http2.py        keeps a stalled or refused HTTP/2 stream from holding up the others
    app_tasks.py    runs the app for each request of a connection
"""

"""The HTTP server. server.py listens, app.py puts the routes together, and each protocol has a folder."""

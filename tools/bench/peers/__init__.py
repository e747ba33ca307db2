"""Other engines, each run by a worker in an environment of their own."""

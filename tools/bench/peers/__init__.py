"""Other engines. The worker and the `with_` modules run in the peers' environment, without ringmill."""

"""The steps of a model that pools: each text ends with its prefill, and gives one vector."""

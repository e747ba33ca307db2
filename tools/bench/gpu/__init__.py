"""`ringmill bench gpu`: tests and measures the GPU backend with no download, and writes one report."""

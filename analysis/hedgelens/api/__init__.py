"""The public Python API that needs no study: runs, and probes on them."""

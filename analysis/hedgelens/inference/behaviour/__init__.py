"""A fixed job through the real converter, decoder and loaders, whose digests key that code.

`parts` lists the job's parts, and `table` runs them and updates `behaviour.json`.
"""

"""The content-hashed cache: keys, entries, stages and source fingerprints."""

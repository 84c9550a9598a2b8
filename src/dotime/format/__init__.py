"""The stored format: manifests, shards and their contracts."""

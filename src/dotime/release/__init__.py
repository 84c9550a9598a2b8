"""The stored format: manifests, shards, their contracts, and facts about published suites."""

"""The package version, apart so that every layer can read it."""

# The reference loader is also called dotime. The label keeps a pin of ours from installing it.
VERSION = "0.6.0+data"

"""The package version, apart so that every layer can read it."""

VERSION = "0.3.0"

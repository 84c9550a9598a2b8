"""The package version. It has its own module so that every layer can import it."""

# The reference loader is also called dotime. With the label, pinning this version cannot install
# that package by mistake.
VERSION = "0.6.0+data"

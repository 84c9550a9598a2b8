"""Adapt docstrings for the API reference. mkdocstrings loads this file as a Griffe extension."""

import re

import griffe

PRIVATE_ATTRIBUTE = re.compile(r"(?m)^ +_\w+: For dotime's own use.*\n?")


class AdaptDocstrings(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring:
            # Griffe shows `>>>` lines as code only under the plural heading.
            text = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)
            obj.docstring.value = PRIVATE_ATTRIBUTE.sub("", text)

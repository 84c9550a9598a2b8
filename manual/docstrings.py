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

    def on_class_members(self, *, cls, **_):
        for name, member in list(cls.members.items()):
            if not member.is_alias and member.docstring and is_internal(member.docstring.value):
                cls.del_member(name)


def is_internal(docstring):
    return docstring.startswith("For dotime's own use")

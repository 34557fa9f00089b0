"""Import modules in one of Python's three ways: python import_forms.py FORM MODULE...

One form can hide a fault in another by importing first, so each gets an interpreter of its own.
"""

import sys
from operator import attrgetter


def import_whole(module):
    """import common.x, and then use common.x"""
    top = __import__(module)
    if "." in module:
        attrgetter(module.partition(".")[2])(top)


def import_from_it(module):
    """from common.x import y"""
    __import__(module, fromlist=["__name__"])


def import_from_parent(module):
    """from common import x"""
    parent, _, name = module.rpartition(".")
    if parent:
        getattr(__import__(parent, fromlist=[name]), name)


FORMS = {form.__name__: form for form in (import_whole, import_from_it, import_from_parent)}


def failures(form, modules):
    for module in modules:
        try:
            FORMS[form](module)
        except (ImportError, AttributeError) as error:
            yield f"{module}: {error}"


if __name__ == "__main__":
    sys.exit("\n".join(failures(sys.argv[1], sys.argv[2:])) or None)

"""`helpers.kit` itself, also in a project that has a `helpers` of its own."""

import sys

from . import course

sys.modules[__name__] = course.load("kit")

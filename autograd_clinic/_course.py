"""The course's modules under a second name, for a project that has a `helpers` of its own."""

from .course import FOLDER

__path__ = [str(FOLDER)]

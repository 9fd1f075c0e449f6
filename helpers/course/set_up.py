"""What a notebook's set-up cell calls, under the course's name."""

from autograd_clinic.course.set_up import finish

__all__ = ["finish"]

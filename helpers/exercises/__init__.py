"""Checks for the exercises. Each runs the learner's code and judges what it does, never how it is written."""

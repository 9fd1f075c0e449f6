"""Autograd Clinic."""

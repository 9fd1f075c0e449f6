"""Graphs, charts, tables and widget panels."""

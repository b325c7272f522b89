"""Showing things to people: progress bars, terminal tables and plots."""

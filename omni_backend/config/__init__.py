"""Parses pipeline files and request parameters into frozen types."""

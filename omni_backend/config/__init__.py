"""Pipeline files and request parameters, parsed into frozen types."""

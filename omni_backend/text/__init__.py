"""Chat templates, parsers and detokenizing."""

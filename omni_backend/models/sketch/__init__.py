"""The embedded demonstration model, which draws one coloured shape."""

"""Any diffusers text-to-image checkpoint, run whole by its own pipeline class."""

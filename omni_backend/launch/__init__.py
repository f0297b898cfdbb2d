"""The command line, export, and starting and watching tritonserver."""

"""Starts the ranks of one replica, joins them in a mesh, and carries commands and tensors between them."""

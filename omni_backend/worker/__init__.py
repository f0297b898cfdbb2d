"""What runs a step: KV tensors, paged attention and sampling."""

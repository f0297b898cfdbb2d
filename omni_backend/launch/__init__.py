"""The `omni` command: it exports model repositories, and starts and watches tritonserver."""

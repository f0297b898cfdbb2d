"""`omni bench` measures the real server beside its peers. A suite is a module whose `run` yields figures."""

"""`omni plan` suggests replicas and bandwidth for a load, from measured step times and a simulation."""

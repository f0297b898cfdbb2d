"""`omni plan`: replicas and bandwidth for a load, from step times and a simulation."""

"""The layers that models are built from. Sharding, quantization and adapters are implemented here, once."""

"""BAGEL, split into a stage that reads and writes, and a denoising stage."""

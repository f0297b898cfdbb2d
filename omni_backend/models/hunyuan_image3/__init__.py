"""HunyuanImage-3: one mixture of experts reads the prompt, may think, and draws."""

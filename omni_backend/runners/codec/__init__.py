"""Decodes audio codes to samples as they arrive in chunks. Qwen3-Omni's and Qwen3-TTS's codecs share this code.

- `runner.py` is the `vocode` stage. Start reading there.
- `decoder.py` groups the chunks of a step into passes of the model, and `graphs.py` replays those on a GPU.
- `model.py` is the model, without the embedding of the codes, which is the family's.
- `transformer.py` and `upsampler.py` are its two halves, and `convolutions.py` has their layers.
- `state.py` lays out what a request keeps between its chunks.
"""

"""What Qwen3-Omni's and Qwen3-TTS's talkers share.

A talker turns text into audio frames. A frame has one code from each of the codec's codebooks, which the checkpoints
call code groups. The talker's model samples the first code, and a small code predictor then samples the others.
"""

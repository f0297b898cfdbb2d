version: 1
name: image
kind: image
model: /models/flux
stages:
  diffusion:
    role: draw
    dtype: float32
    max_num_seqs: 4
    admission_wait_ms: 5.0
kv_transfer_config:
  kv_connector_extra_config: {}

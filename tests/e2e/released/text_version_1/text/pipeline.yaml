version: 1
name: text
kind: text
model: HuggingFaceTB/SmolLM2-135M-Instruct
stages:
  ar: {}
kv_transfer_config:
  kv_connector_extra_config: {}

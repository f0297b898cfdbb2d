name: agent
stages:
  asr: {role: transcribe}
  retrieve: {function: retrieval.Retriever, model: sentence-transformers/all-MiniLM-L6-v2}
  answer:
    role: generate
    prompt: "{document}\n\nAnswer in one sentence, from the text above: {text}"
    default_sampling_params: {temperature: 0, max_tokens: 60}
  tts: {role: speak}
outputs: {document: retrieve.document}

name: poster
stages:
  rewrite: {role: generate, prompt: "Describe in one sentence: {text}", default_sampling_params: {max_tokens: 60}}
  ar: {role: prefill}
  diffusion: {role: denoise}
  upscale: {function: my_stages.upscale}
  check: {triton_model: nsfw, inputs: {IMAGE: diffusion.image}, gate: true}
outputs: {image_output: upscale.image, rewritten: rewrite.text, score: check.SCORE}

"""Writes the checkpoints in this folder. README.md says in which environments.

python make.py LIBRARY
"""

import shutil
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

HERE = Path(__file__).parent
VOCABULARY = 48
GROUP_SIZE = 32


def save_plain(folder):
    """Saves a random Llama of one layer, with a tokenizer whose words are numbers."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=512,
        initializer_range=0.2,
        pad_token_id=0,
    )
    model = LlamaForCausalLM(config).half()
    model.model.layers[0].mlp.up_proj.weight.data[::5].abs_()  # these rows get the zero point 0
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({str(token): token for token in range(VOCABULARY)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2").save_pretrained(folder)
    return torch.randint(3, VOCABULARY, (16, 64)).tolist()


def keep(name, written, dequantized):
    folder = HERE / name
    folder.mkdir(exist_ok=True)
    for file in ("config.json", "model.safetensors"):
        shutil.copy(Path(written) / file, folder)
    weights = {f"{layer}.weight": weight.contiguous() for layer, weight in dequantized.items()}
    save_file(weights, HERE / f"{name}.safetensors")


def with_autoawq(plain, calibration, written):
    from awq import AutoAWQForCausalLM
    from awq.utils.packing_utils import dequantize_gemm

    model = AutoAWQForCausalLM.from_pretrained(plain, device_map="cpu")
    config = {"zero_point": True, "q_group_size": GROUP_SIZE, "w_bit": 4, "version": "GEMM"}
    model.quantize(None, config, calib_data=calibration, max_calib_seq_len=64, apply_clip=False)
    model.save_quantized(written)
    layers = {name: x for name, x in model.model.named_modules() if hasattr(x, "qweight")}
    dequantized = {name: dequantize_gemm(x.qweight, x.qzeros, x.scales, 4, GROUP_SIZE).T for name, x in layers.items()}
    keep("awq", written, dequantized)


def with_gptqmodel(plain, calibration, written):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    cases = {
        "gptq": {"bits": 4, "sym": True, "desc_act": False},
        "gptq_desc_act": {"bits": 4, "sym": False, "desc_act": True},
        "gptq_v2": {"bits": 4, "sym": False, "desc_act": False, "format": "gptq_v2"},
        "gptq_8_bits": {"bits": 8, "sym": False, "desc_act": False, "group_size": -1, "act_group_aware": False},
    }
    for name, options in cases.items():
        config = QuantizeConfig(**{"group_size": GROUP_SIZE, "offload_to_disk": False, "device": "cpu"} | options)
        model = GPTQModel.load(plain, config, dtype=torch.float16)
        model.quantize([{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in calibration])
        model.save(f"{written}/{name}")
        loaded = GPTQModel.load(f"{written}/{name}", backend=BACKEND.TORCH, device="cpu", dtype=torch.float16)
        layers = {layer: x for layer, x in loaded.model.named_modules() if hasattr(x, "qweight")}
        keep(name, f"{written}/{name}", {layer: x.dequantize_weight().T for layer, x in layers.items()})


def with_compressed_tensors(plain, calibration, written):
    """Writes `actorder: group`, which newer versions no longer have. Each layer gets a random order of its own."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = LlamaForCausalLM.from_pretrained(plain, torch_dtype=torch.float16)
    weights = {"num_bits": 4, "strategy": "group", "group_size": GROUP_SIZE, "actorder": "group"}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    layers = {name: x for name, x in model.named_modules() if hasattr(x, "weight_scale")}
    for layer in layers.values():
        order = torch.randperm(layer.in_features)
        layer.weight_g_idx.data = (order.argsort() // GROUP_SIZE).int()
        grouped = layer.weight.data[:, order].unflatten(1, (-1, GROUP_SIZE))
        scales, _ = calculate_qparams(grouped.amin(2), grouped.amax(2), layer.quantization_scheme.weights)
        layer.weight_scale.data = scales
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    model.save_pretrained(written, state_dict=compressor.compress(model))
    compressor.update_config(written)
    compressor.decompress(written, model)
    keep("compressed_tensors_actorder", written, {name: layer.weight.data for name, layer in layers.items()})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as plain, tempfile.TemporaryDirectory() as written:
        write = globals()[f"with_{sys.argv[1].replace('-', '_')}"]
        write(plain, save_plain(plain), written)

"""Downloads SmolLM2 from huggingface.co and writes it as GGUF: convert.py OUTPUT.gguf

llama.cpp's own converter needs PyTorch, which is several times the size of this model.
"""

import json
import sys
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 (teaches NumPy the weights' bfloat16)
import numpy
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


def download_json(name):
    return json.loads(Path(hf_hub_download(REPOSITORY, name)).read_text(encoding="utf-8"))


def add_architecture(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def add_tokenizer(writer, config, tokenizer):
    by_id = {number: token for token, number in tokenizer["model"]["vocab"].items()}
    kinds = [gguf.TokenType.NORMAL] * len(by_id)
    for added in tokenizer["added_tokens"]:
        kinds[added["id"]] = gguf.TokenType.CONTROL
    # A merge is "a b" in older tokenizer files, and ["a", "b"] in newer ones.
    merges = tokenizer["model"]["merges"]
    if isinstance(merges[0], list):
        merges = [f"{left} {right}" for left, right in merges]

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([by_id[number] for number in range(len(by_id))])
    writer.add_token_types(kinds)
    writer.add_token_merges(merges)
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    # The chat template begins with that token itself.
    writer.add_add_bos_token(False)


def interleave_halves(weights, heads):
    """Transformers rotates a head's row i with row i + half; llama.cpp rotates neighbours."""
    first, second = numpy.split(weights.reshape(heads, -1, weights.shape[-1]), 2, axis=1)
    return numpy.stack([first, second], axis=2).reshape(weights.shape)


def add_weights(writer, config, tensors):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weights in tensors.items():
        if name.endswith("q_proj.weight"):
            weights = interleave_halves(weights, config["num_attention_heads"])
        elif name.endswith("k_proj.weight"):
            weights = interleave_halves(weights, config["num_key_value_heads"])
        # Half precision is slower on a build for any x86-64, as conda-forge's is.
        weights = weights.astype(numpy.float32)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weights)


def main(output):
    config = download_json("config.json")
    writer = gguf.GGUFWriter(output, "llama")
    add_architecture(writer, config)
    add_tokenizer(writer, config, download_json("tokenizer.json"))
    add_weights(writer, config, load_file(hf_hub_download(REPOSITORY, "model.safetensors")))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])

"""Downloads all-MiniLM-L6-v2 from huggingface.co and writes it as GGUF: convert.py OUTPUT.gguf

llama.cpp's own converter needs PyTorch, which is many times the size of this model.
"""

import json
import sys
from pathlib import Path

import gguf
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"


def download_json(name):
    return json.loads(Path(hf_hub_download(REPOSITORY, name)).read_text(encoding="utf-8"))


def respell(token):
    """WordPiece marks the pieces within a word, and llama.cpp those that begin one."""
    if token.startswith("[") and token.endswith("]"):
        return token
    return token[2:] if token.startswith("##") else "\u2581" + token


config, ids = download_json("config.json"), download_json("tokenizer.json")["model"]["vocab"]
writer = gguf.GGUFWriter(sys.argv[1], "bert")
writer.add_block_count(config["num_hidden_layers"])
writer.add_context_length(config["max_position_embeddings"])
writer.add_embedding_length(config["hidden_size"])
writer.add_feed_forward_length(config["intermediate_size"])
writer.add_head_count(config["num_attention_heads"])
writer.add_layer_norm_eps(config["layer_norm_eps"])
writer.add_causal_attention(False)
writer.add_pooling_type(gguf.PoolingType.MEAN)

writer.add_tokenizer_model("bert")
writer.add_token_list([respell(token) for token in sorted(ids, key=ids.get)])
writer.add_token_type_count(config["type_vocab_size"])
writer.add_bos_token_id(ids["[CLS]"])
writer.add_sep_token_id(ids["[SEP]"])
writer.add_unk_token_id(ids["[UNK]"])
writer.add_pad_token_id(ids["[PAD]"])

names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
for name, weights in load_file(hf_hub_download(REPOSITORY, "model.safetensors")).items():
    if not name.startswith("pooler.") and name != "embeddings.position_ids":
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight", ".bias"]), weights)

writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()

"""Serves a SmolLM2 model with llama.cpp, as a real endpoint: python -m tests.llama MODEL [PORT]"""

import contextlib
import json
import shutil
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import gguf
import pytest
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

from opid.data import data_root

from .endpoint import free_port


def to_gguf(name):
    """llama.cpp's conda package has no converter. This one covers SmolLM2, with 8-bit matrices."""
    target = data_root() / "gguf" / f"{name.rpartition('/')[2]}.gguf"
    if target.exists():
        return target
    folder = Path(snapshot_download(name, allow_patterns=["*.json", "model.safetensors"]))
    config, tokenizer, chat = (
        json.loads((folder / f"{file}.json").read_bytes()) for file in ("config", "tokenizer", "tokenizer_config")
    )
    target.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(target.with_suffix(".partial"), "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    vocabulary, special = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(chat["chat_template"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half_head = config["hidden_size"] // config["num_attention_heads"] // 2
    for key, tensor in load_file(folder / "model.safetensors").items():
        if key.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, not halves
            tensor = tensor.unflatten(0, (-1, 2, half_head)).transpose(1, 2).flatten(0, 2)
        kind = gguf.GGMLQuantizationType.Q8_0 if tensor.ndim == 2 else gguf.GGMLQuantizationType.F32
        data = gguf.quantize(tensor.float().numpy(), kind)
        writer.add_tensor(names.get_name(key, try_suffixes=(".weight",)), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target.with_suffix(".partial").rename(target)


@contextlib.contextmanager
def llama_server(name="HuggingFaceTB/SmolLM2-135M-Instruct", port=None, threads=1):
    """Yields the endpoint's base URL."""
    if not shutil.which("llama-server"):
        pytest.skip("llama-server is not on PATH")
    port = port or free_port()
    command = ["llama-server", "-m", to_gguf(name), "--host", "127.0.0.1", "--port", port, "-t", threads]
    command += ["--ctx-size", 16384, "--parallel", 4, "--log-disable"]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(600):
                assert server.poll() is None, "llama-server stopped"
                with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.terminate()


if __name__ == "__main__":
    with llama_server(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 8080, threads=-1) as url:
        print(f"export OPENAI_BASE_URL={url}", flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            time.sleep(10**8)

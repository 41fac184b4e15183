"""Times generation beside llama.cpp, on the same f32 weights and the same cores.

Needs llama.cpp's llama-bench, the Python packages gguf, safetensors and torch, and the Hugging Face
folder of a Llama with a tied head, such as SmolLM2-135M.
"""

import argparse
import json
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import gguf
from compare import execute, heading, interleave, middle, ratio, row
from safetensors.torch import load_file


def write_gguf(folder: Path, path: Path) -> None:
    """For timing alone: it has no tokenizer, and the heads' features keep Hugging Face's order."""
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, value in load_file(folder / "model.safetensors").items():
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), value.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_endless(folder: Path, copy: Path) -> None:
    """Without an end token, the model gives as many tokens as it is asked for."""
    shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("generation_config.json"))
    config = json.loads((folder / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | {"eos_token_id": None}))


def ours(args: argparse.Namespace, folder: Path, threads: int) -> float:
    def seconds(tokens: int) -> float:
        command = [args.bin / "lockstep", "predict", folder, "--prompt", "The", "--device", "cpu"]
        start = time.perf_counter()
        execute([*command, "--temperature", 0, "--threads", threads, "--tokens", tokens])
        return time.perf_counter() - start

    return float(args.tokens / (seconds(args.tokens + 1) - seconds(1)))  # Less the loading.


def theirs(args: argparse.Namespace, file: Path, threads: int) -> float:
    command = [args.llama_bench, "-m", file, "-p", 0, "-n", args.tokens, "-t", threads, "-r", 1]
    return float(json.loads(execute([*command, "-o", "json"]).stdout)[0]["avg_ts"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--bin", type=Path, default=Path("build/bin"), help="has lockstep")
    parser.add_argument("--llama-bench", default="llama-bench")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=128)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        folder, file = Path(work, "model"), Path(work, "model.gguf")
        write_endless(args.folder, folder)
        write_gguf(args.folder, file)
        heading("Generation: threads", "Lockstep, tokens/s", "llama.cpp", "Speed-up")
        for threads in (1, 2):
            a, b = interleave(
                args.rounds,
                partial(ours, args, folder, threads),
                partial(theirs, args, file, threads),
            )
            row(threads, middle(a), middle(b), ratio(a, b))


if __name__ == "__main__":
    main()

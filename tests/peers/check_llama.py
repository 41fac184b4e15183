"""Compares Lockstep with Transformers, tokenizers and PEFT on a real Llama-family model, and exits
with 1 if they differ.

    python tests/peers/check_llama.py [--build build] [FOLDER or hub name]

It needs a build with tests, about 4 GB of memory, and the packages torch, transformers and peft.
"""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from transformers import AutoTokenizer

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "tests" / "gpt"))

import reference
from check_transformers import Comparison

RATE = 1e-3


def mixed_text() -> str:
    """Over 1 MB of prose, code, digits and seeded mixtures of scripts, emoji and white space."""
    sources = sorted([*ROOT.glob("docs/*.md"), *ROOT.glob("nn/*.cpp"), *ROOT.glob("tests/*/*.py")])
    pool, draw = "".join(reference.HARD_TEXTS) + "Những người thợ gửi kết quả", random.Random(0)
    starts = (draw.randrange(len(pool)) for _ in range(70_000))
    pieces = [pool[start : start + draw.randint(1, 15)] for start in starts]
    return "".join([source.read_text() for source in sources] + pieces)


def check_inference(check: Any, folder: Path, tokenizer: Any, model: Any) -> None:
    text = mixed_text()
    ids = tokenizer.encode(text).ids
    same = check.probe("tokens", folder, text).tolist() == ids
    check.report(same, f"{len(ids)} token ids of {len(text.encode()) / 1e6:.1f} MB")

    passage = reference.TEXT.read_text()[:120]
    logits = reference.logits(model, tokenizer.encode(passage).ids)
    check.near("logits", check.probe("logits", folder, passage), logits)

    chat, prompt = AutoTokenizer.from_pretrained(folder), reference.PROMPT
    if chat.chat_template:
        question = [{"role": "user", "content": "What is a gradient?"}]
        prompt = chat.apply_chat_template(question, tokenize=False, add_generation_prompt=True)
    tokens = reference.greedy(
        model, chat.encode(prompt, add_special_tokens=not chat.chat_template), 30
    )
    greedy = tokenizer.decode(tokens, skip_special_tokens=False).removesuffix(chat.eos_token or "")
    flags = ("--prompt", prompt, "--tokens", 30, "--temperature", 0)
    ours = check.run("bin/lockstep", "predict", folder, *flags)
    check.report(f"{greedy}\n".endswith(ours), f"greedy continuation {ours[len(prompt) :]!r}")


def check_lora(check: Any, folder: Path, tokenizer: Any, model: Any) -> None:
    torch.manual_seed(0)
    start, out = check.scratch / "start", check.scratch / "tuned"
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, task_type="CAUSAL_LM"))
    model.save_pretrained(start)
    sizes = ("--steps", reference.STEPS, "--batch", reference.BATCH, "--context", reference.WINDOW)
    flags = ("--init", start, "--data", reference.TEXT, "--out", out, "--lr", RATE, "--no-shuffle")
    check.run("bin/lockstep", "train", "llama", *sizes, *flags)
    ours = [json.loads(line)["loss"] for line in (out / "metrics.jsonl").read_text().splitlines()]
    tokens = tokenizer.encode(reference.TEXT.read_text()).ids
    check.near("five LoRA losses", ours, reference.fine_tune(model.eval(), tokens, RATE), 1e-4)
    size = (out / "checkpoint.safetensors").stat().st_size / 1e6
    check.report(size < 20, f"the checkpoint at rank 8 takes {size:.1f} MB")

    logits = check.probe("logits", out / "adapter", reference.PROMPT)
    prompt = tokenizer.encode(reference.PROMPT).ids
    model = peft.AutoPeftModelForCausalLM.from_pretrained(out / "adapter", dtype=torch.float32)
    check.near("the adapter in PEFT: logits", logits, reference.logits(model.eval(), prompt))
    model = reference.load_model(out)
    check.near("the merged folder in Transformers: logits", logits, reference.logits(model, prompt))
    kept = [
        path for pattern in ("*token*", "generation*", "chat*") for path in folder.glob(pattern)
    ]
    same = all(path.read_bytes() == (out / path.name).read_bytes() for path in kept)
    check.report(same, f"unchanged: {', '.join(sorted(path.name for path in kept))}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--build", type=Path, default=Path("build"))
    args = parser.parse_args()
    folder = Path(args.model).absolute()
    if not folder.is_dir():
        wanted = ["*.json", "model*.safetensors", "*.txt", "*.jinja"]
        folder = Path(snapshot_download(args.model, allow_patterns=wanted))

    # Not AutoTokenizer, which drops SmolLM2's rule for digits.
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    model = reference.load_model(folder)
    with tempfile.TemporaryDirectory() as scratch:
        check = Comparison(args.build, Path(scratch))
        check_inference(check, folder, tokenizer, model)
        check_lora(check, folder, tokenizer, model)
    return 0 if check.passed else 1


if __name__ == "__main__":
    sys.exit(main())

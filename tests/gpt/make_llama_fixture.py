"""Writes tests/fixtures/llama: tiny random Llama 3 and Qwen2 folders, a tokenizer like SmolLM2's,
PEFT adapters, and what Transformers, tokenizers and PEFT make of them. Run make_fixture.py first.
"""

import json
import shutil
import unicodedata
from pathlib import Path
from typing import Any

import peft
import reference
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, trainers
from tokenizers import pre_tokenizers as pre
from tokenizers import processors as post

ROOT = reference.TEXT.parents[1] / "llama"
PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
VIETNAMESE = "Những người thợ gửi kết quả về, rồi đợi ở vòng thứ 12."
SAMPLES = [
    *reference.HARD_TEXTS,
    "def f(x):\n    return x**2  # 12345\r\n\n\tif (a!=b) {\n  y =  1024;\n}\n",
    "1234567 10 100 1000  7 a1b22c333 ²³ 3.14 IT'S WE'RE",
    VIETNAMESE,
    unicodedata.normalize("NFD", VIETNAMESE),
    "the lockstep lockstep<|end|>ñ<tool> \x04\x06th\x13e Việt Vie\u0323\u0302t allreduce",
]
ROWS = [("2 + 2 =", " 4"), ("The ring has", " no master."), ("Each rank", " sends its share")]
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
SIZES = {"vocab_size": 448, "hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 4096}


def train_tokenizer(steps: list[Any], alphabet: list[str]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre.Sequence(steps), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=420, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([reference.TEXT.read_text(), *SAMPLES[-5:-2] * 3], trainer)
    return tokenizer


def split_tokenizer(digits: str) -> Tokenizer:
    split = pre.Split(Regex(PATTERN.replace("DIGITS", digits)), "isolated")
    steps = [split, pre.ByteLevel(add_prefix_space=False, use_regex=False)]
    return train_tokenizer(steps, pre.ByteLevel.alphabet())


def llama3_tokenizer() -> Tokenizer:
    state = json.loads(split_tokenizer(r"\p{N}{1,3}").to_str())
    state["model"]["vocab"]["Ġlockstep"] = 420  # No merge leads to it.
    state["model"]["ignore_merges"] = True
    tokenizer = Tokenizer.from_str(json.dumps(state))
    tokenizer.add_special_tokens(["<|begin|>", "<|endoftext|>", "<|end|>"])
    template = post.TemplateProcessing(single="<|begin|> $A", special_tokens=[("<|begin|>", 421)])
    tokenizer.post_processor = post.Sequence([post.ByteLevel(), template])
    return tokenizer


def qwen2_tokenizer() -> Tokenizer:
    tokenizer = split_tokenizer(r"\p{N}")
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|end|>"])
    tokenizer.add_tokens(["Việt", "ñ"])
    return tokenizer


def smollm2_tokenizer() -> Tokenizer:
    steps = [pre.Digits(individual_digits=True), pre.ByteLevel(add_prefix_space=False)]
    tokenizer = train_tokenizer(steps, sorted(set(pre.ByteLevel.alphabet()) - set("ĄĆēðÿ")))
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer


def compact(path: Path, **changes: object) -> None:
    path.write_text(json.dumps(json.loads(path.read_text()) | changes, ensure_ascii=False) + "\n")


def write_model(name: str, config: Any, tokenizer: Tokenizer, dtype: torch.dtype) -> None:
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():  # Large weights, and norms and biases that are not 1 and 0.
        for parameter in model.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    model.generation_config.update(do_sample=True, temperature=0.6)
    model.to(dtype).save_pretrained(
        ROOT / name, max_shard_size="50KB" if name == "llama3" else "1GB"
    )
    ends = {"eos_token": "<|end|>", "pad_token": "<|end|>", "chat_template": TEMPLATE}
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **ends)
    wrapped.save_pretrained(ROOT / name)
    compact(ROOT / name / "tokenizer.json")


def write_adapter(name: str, base: str, **settings: Any) -> None:
    config = peft.LoraConfig(r=2, lora_alpha=6, task_type="CAUSAL_LM", **settings)
    model = peft.get_peft_model(reference.load_model(ROOT / base), config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * parameter.requires_grad * torch.randn_like(parameter))
    model.save_pretrained(ROOT / name)
    (ROOT / name / "README.md").unlink()
    compact(ROOT / name / "adapter_config.json", base_model_name_or_path=f"../{base}")


def answer_loss(model: Any, tokenizer: Tokenizer) -> torch.Tensor:
    """Of one padded batch of ROWS, where the pad token is the end token."""
    end = tokenizer.token_to_id("<|end|>")
    tokens, labels = torch.full((len(ROWS), 24), end), torch.full((len(ROWS), 24), -100)
    for row, (prompt, completion) in enumerate(ROWS):
        asked = tokenizer.encode(prompt).ids
        answer = [*tokenizer.encode(completion, add_special_tokens=False).ids, end]
        tokens[row, : len(asked + answer)] = torch.tensor(asked + answer)
        labels[row, len(asked) : len(asked + answer)] = torch.tensor(answer)
    loss: torch.Tensor = model(tokens, labels=labels).loss.detach()
    return loss


def write_expected(tokenizers: dict[str, Tokenizer]) -> None:
    tensors, texts = {}, {f"sample{index}": text for index, text in enumerate(SAMPLES)}
    for name, tokenizer in tokenizers.items():
        for key, text in texts.items():
            tensors[f"{name}.{key}"] = torch.tensor(tokenizer.encode(text).ids, dtype=torch.int32)
    far = [position * position % 397 for position in range(2001)]
    for name in "llama3", "qwen2":
        model, tokenizer = reference.load_model(ROOT / name), tokenizers[name]
        tensors[f"{name}.logits"] = reference.logits(model, far)[[0, 15, 2000]]
        greedy = reference.greedy(model, tokenizer.encode(reference.PROMPT).ids, 12)
        tensors[f"{name}.greedy"] = torch.tensor(greedy, dtype=torch.int32)
        tensors[f"{name}.answer_loss"] = answer_loss(model, tokenizer)
    for name, base in ("llama3_lora", "llama3"), ("gpt_lora", "../gpt/model"):
        model = reference.load_model(ROOT / base)
        model = peft.PeftModel.from_pretrained(model, ROOT / name, is_trainable=True).eval()
        tokenizer = Tokenizer.from_file(str(ROOT / base / "tokenizer.json"))
        tensors[f"{name}.logits"] = reference.logits(model, far[:16])[-1]
        losses = reference.fine_tune(model, tokenizer.encode(reference.TEXT.read_text()).ids, 0.01)
        tensors[f"{name}.losses"] = torch.tensor(losses)
        tensors[f"{name}.tuned_logits"] = reference.logits(model, far[:16])[-1]
    save_file(tensors, ROOT / "expected.safetensors", texts | {"prompt": reference.PROMPT})


def main() -> None:
    torch.manual_seed(0)
    shutil.rmtree(ROOT, ignore_errors=True)
    made = {"llama3": llama3_tokenizer(), "qwen2": qwen2_tokenizer()}
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
    rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 512}
    ends = {"bos_token_id": 421, "eos_token_id": [422, 423]}
    llama = transformers.LlamaConfig(**SIZES, **HEADS, **ends, head_dim=8, rope_parameters=rope)
    write_model("llama3", llama, made["llama3"], torch.bfloat16)
    rope = {"rope_type": "default", "rope_theta": 1e6}
    qwen = transformers.Qwen2Config(
        **SIZES, **HEADS, eos_token_id=421, tie_word_embeddings=True, rope_parameters=rope
    )
    write_model("qwen2", qwen, made["qwen2"], torch.float32)

    # A word that only tokenizer_config.json knows.
    made["qwen2"].add_tokens([AddedToken("<tool>", normalized=False)])
    word = {str(made["qwen2"].token_to_id("<tool>")): {"content": "<tool>", "normalized": False}}
    compact(ROOT / "qwen2" / "tokenizer_config.json", added_tokens_decoder=word)
    made["smollm2"] = smollm2_tokenizer()
    (ROOT / "smollm2").mkdir()
    made["smollm2"].save(str(ROOT / "smollm2" / "tokenizer.json"), pretty=False)

    write_adapter(
        "llama3_lora", "llama3", target_modules=["q_proj", "v_proj", "up_proj", "lm_head"]
    )
    pattern = r".*\.(attn\.c_attn|1\.mlp\.c_fc)"
    write_adapter(
        "gpt_lora", "../gpt/model", target_modules=pattern, fan_in_fan_out=True, use_rslora=True
    )
    lines = [json.dumps({"prompt": prompt, "completion": answer}) for prompt, answer in ROWS]
    (ROOT / "rows.jsonl").write_text("\n".join(lines) + "\n")
    write_expected(made)


if __name__ == "__main__":
    main()

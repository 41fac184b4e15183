"""Writes tests/fixtures/gpt: a tiny random GPT-2, and what Transformers makes of it."""

import json

import reference
import torch
from safetensors.torch import save_file
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

ROOT = reference.TEXT.parent
FOLDER = ROOT / "model"
VOCABULARY = 400


def write_tokenizer() -> None:
    trained = ByteLevelBPETokenizer()
    trained.train([str(reference.TEXT)], VOCABULARY, special_tokens=["<|endoftext|>"])
    (ROOT / "older").mkdir(exist_ok=True)
    trained.save_model(str(ROOT / "older"))  # vocab.json and merges.txt
    GPT2Tokenizer.from_pretrained(ROOT / "older").save_pretrained(FOLDER)
    path = FOLDER / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()), ensure_ascii=False) + "\n")


def write_model() -> None:
    sizes = {"vocab_size": VOCABULARY, "n_positions": 32, "n_embd": 24, "n_head": 3, "n_layer": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    # Large weights, and norms and biases that are not 1 and 0, so that every mistake shows.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    model.save_pretrained(FOLDER)
    (FOLDER / "generation_config.json").unlink()


def write_expected() -> None:
    tokenizer, model = AutoTokenizer.from_pretrained(FOLDER), reference.load_model(FOLDER)
    splitter = tokenizer.backend_tokenizer.pre_tokenizer
    prompt = tokenizer.encode(reference.PROMPT)
    greedy = reference.greedy(model, prompt, 32 - len(prompt))
    text = reference.TEXT.read_text()
    expected = {
        "prompt": torch.tensor(prompt),
        "logits": reference.logits(model, prompt),
        "greedy": torch.tensor(greedy, dtype=torch.int32),
        "losses": torch.tensor(reference.fine_tune(model, tokenizer.encode(text))),
    }
    expected["tuned_logits"] = reference.logits(model, prompt)[-1]
    texts = {"prompt": reference.PROMPT, "greedy": tokenizer.decode(greedy)}
    for index, sample in enumerate(reference.HARD_TEXTS):
        texts[f"sample{index}"] = sample
        word_bytes = [len(word) for word, _ in splitter.pre_tokenize_str(sample)]
        for name, values in ("tokens", tokenizer.encode(sample)), ("words", word_bytes):
            expected[f"sample{index}.{name}"] = torch.tensor(values, dtype=torch.int32)
    save_file(expected, ROOT / "expected.safetensors", texts)


if __name__ == "__main__":
    torch.manual_seed(0)
    write_tokenizer()
    write_model()
    write_expected()

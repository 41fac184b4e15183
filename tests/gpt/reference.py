"""What Transformers computes, for the scripts that make fixtures and compare with it."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

TEXT = Path(__file__).parents[1] / "fixtures" / "gpt" / "text.txt"
PROMPT = "The ring has no master. Each rank"
STEPS, BATCH, WINDOW = 5, 2, 16  # Of fine-tuning, at the default rate.

# Mixed scripts, emoji and odd white space.
HARD_TEXTS = [
    "It's we'LL they've I'm 'sup ''d don\u2019t 'Twas the ranks'",
    "3.14159 1,000,000 2nd x86_64 \u0663\u0664 \u00bd \u2167 \u00b2",
    "Größe maître e\u0301 ǅ кольца ελληνικά 環には主が 한국어",
    "العربية עברית हिन्दी ไทย",
    "🙂🙂 the 👩\u200d👩\u200d👧 👍🏽 🇳🇴 1\ufe0f\u20e3 ❤\ufe0f!",
    "  two  spaces   three\t\ttabs \t mixed\r\n\r\n\n line\v\f end   ",
    "a\u00a0b \u00a0 c\u2003\u2003d\u3000e\u2028f\u2029g\u0085h\u1680i\u202fj",
    "not  \u180e spaces  \u200b here  \ufeff or  \x1c\x1f there  \x00\x7f\u00ad",
    "<|endoftext|>a <|endoftext|> b<|endoftext|><|endoftext|>  <|endoftext <|<|endoftext|>|>",
    "the" * 40 + " " * 41 + "=" * 43 + "0" * 37,
]


def load_model(folder: Path) -> Any:
    """In f32 and eval mode, so without dropout. Fails unless every weight is found and used."""
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    report["unexpected_keys"] = [k for k in report["unexpected_keys"] if ".attn.bias" not in k]
    if any(report.values()):
        raise ValueError(f"{folder} does not load cleanly: {report}")
    return model.eval()


def logits(model: Any, tokens: list[int]) -> torch.Tensor:
    result: torch.Tensor = model(torch.tensor([tokens])).logits[0].detach()
    return result


def greedy(model: Any, tokens: list[int], count: int) -> list[int]:
    """The prompt and its continuation."""
    prompt = torch.tensor([tokens])
    mask = torch.ones_like(prompt)
    result = model.generate(prompt, attention_mask=mask, max_new_tokens=count, do_sample=False)
    return list(result[0].tolist())


def fine_tune(model: Any, tokens: list[int], rate: float = 5e-5) -> list[float]:
    """The losses of `lockstep train --no-shuffle`."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=rate, fused=True)
    windows = torch.tensor(tokens).unfold(0, WINDOW + 1, WINDOW)
    losses = []
    for batch in windows.split(BATCH)[:STEPS]:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(batch[:, :-1]).logits.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses

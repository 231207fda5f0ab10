"""Writes tests/files/llama: a tiny random Llama as Transformers saves it, and what Transformers makes of a prompt."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

FOLDER = Path(__file__).with_name("llama")


def main() -> None:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=24,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        tie_word_embeddings=True,
        initializer_range=0.5,
        eos_token_id=[],
    )
    model = LlamaForCausalLM(config).bfloat16()
    model.config.save_pretrained(FOLDER)
    save_file(
        {name: value for name, value in model.state_dict().items() if name != "lm_head.weight"},
        FOLDER / "model.safetensors",
    )
    model = LlamaForCausalLM.from_pretrained(FOLDER, dtype=torch.float32)
    ids = torch.randint(24, (1, 9))
    text = ids
    with torch.no_grad():
        for _ in range(12):
            text = torch.cat([text, model(text).logits[:, -1:].argmax(-1)], 1)
        save_file({"ids": ids[0], "logits": model(ids).logits, "next": text[0, 9:]}, FOLDER / "expected.safetensors")


if __name__ == "__main__":
    main()

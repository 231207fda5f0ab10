"""Writes tests/files/llama: a tiny random Llama as Transformers saves it, and what Transformers makes of a prompt."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig, LlamaForCausalLM

FOLDER = Path(__file__).with_name("llama")
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
# Each changes config.json, adds a generation_config.json, or stores the embedding times a factor under more names.
VARIANTS: dict[str, dict[str, Any]] = {
    "theta beside the parameters": {"config": {"rope_theta": 3.0, "rope_parameters": {"rope_type": "default"}}},
    "theta in both places": {"config": {"rope_theta": 3.0}},
    "type": {"config": {"rope_parameters": {"type": "linear", "factor": 4.0}}},
    "llama3": {"config": {"rope_theta": 50.0, "rope_scaling": {"rope_type": "llama3", **LLAMA3}}},
    "null": {"config": {"eos_token_id": None, "rope_parameters": None, "rope_scaling": None}},
    "end in the config": {"config": {"eos_token_id": list(range(12))}},
    "end for generation": {"generation": {"eos_token_id": list(range(12)), "temperature": 0.6, "do_sample": True}},
    "no end for generation": {"config": {"eos_token_id": list(range(12))}, "generation": {"bos_token_id": 1}},
    "inv_freq": {"tensors": {"model.layers.0.self_attn.rotary_emb.inv_freq": 1}},
    "tied twice": {"tensors": {"lm_head.weight": 1}},
    "untied by its values": {"tensors": {"lm_head.weight": -1}},
}


def generated(variant: dict[str, Any], ids: torch.Tensor) -> list[int]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(shutil.copytree(FOLDER, Path(name, "model")))
        config = json.loads((folder / "config.json").read_text()) | variant.get("config", {})
        (folder / "config.json").write_text(json.dumps(config))
        if "generation" in variant:
            (folder / "generation_config.json").write_text(json.dumps(variant["generation"]))
        tensors = load_file(FOLDER / "model.safetensors")
        more = {
            key: tensors["model.embed_tokens.weight"] * factor for key, factor in variant.get("tensors", {}).items()
        }
        save_file(tensors | more, folder / "model.safetensors")
        model = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
        text = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=12, do_sample=False, pad_token_id=0
        )
        return text[0, ids.size(1) :].tolist()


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
    lines = [f"{json.dumps(name)}: {json.dumps(one | {'next': generated(one, ids)})}" for name, one in VARIANTS.items()]
    (FOLDER / "variants.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()

"""Has transformers make the models in tiny_models/, and records what it computes with them.

It needs PyTorch, and the batches that the example draws: set LOWPREC_FINETUNE_PROGRAM as the tests
do. Its arguments are the models to make again, by default all.
"""

import json
import sys
from pathlib import Path

import tokenizers
import torch
import transformers
from finetune_running import CHAT_CONTEXT, CONTEXT, FOR_CHATS, MODELS, TEXT, Running, losses_of
from safetensors.torch import save_file

sys.path.append(str(Path(__file__).resolve().parents[2] / "bench"))
from finetune_peer import IGNORED, finetune, load_net, padded, read_examples

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
SHARED = {"vocab_size": 320, "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.2}
LLAMA = SHARED | {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
ODD = SHARED | {"vocab_size": 307, "hidden_size": 21, "intermediate_size": 19, "head_dim": 10}
ODD |= {"num_attention_heads": 3, "num_key_value_heads": 1}
ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 50.0}
ROPE |= {"rope_type": "llama3", "original_max_position_embeddings": 32}
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
CONFIGS = {
    "gpt2": transformers.GPT2Config(
        n_embd=16, n_layer=2, n_head=2, n_positions=64, **SHARED, **NO_DROPOUT
    ),
    "llama": transformers.LlamaConfig(
        **LLAMA,
        head_dim=8,
        rope_parameters=ROPE,
        attention_bias=True,
        mlp_bias=True,
        pad_token_id=70,
    ),
    "qwen2": transformers.Qwen2Config(**LLAMA, tie_word_embeddings=True),
    "qwen3": transformers.Qwen3Config(**ODD, num_hidden_layers=2),
    "gemma3": transformers.Gemma3TextConfig(
        **ODD,
        num_hidden_layers=3,
        layer_types=["sliding_attention", "sliding_attention", "full_attention"],
        sliding_window=7,
        query_pre_attn_scalar=5,
        rope_parameters={
            "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 900.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
        },
    ),
}


def write_tokenizer():
    pairs = tokenizers.ByteLevelBPETokenizer()
    pairs.train([str(TEXT)], vocab_size=300, special_tokens=["<end>"], show_progress=False)
    (MODELS / "tokenizer").mkdir(parents=True, exist_ok=True)
    pairs.save(str(MODELS / "tokenizer/tokenizer.json"), pretty=False)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    settings |= dict.fromkeys(["eos_token", "unk_token", "pad_token"], "<end>")
    (MODELS / "tokenizer/tokenizer_config.json").write_text(json.dumps(settings) + "\n")


def train_as_ours(running, folder, data, context, *flags):
    ours = running.result("--model", folder, "--data", data, "--steps", 5, *flags)
    batches = [step["samples"] for step in ours["history"]]
    theirs = finetune(str(folder), str(data), context, "fp32", batches, True)
    return {"batches": batches, "losses": losses_of(theirs)}


def record_gradients(name, folder, chats, chosen):
    """Those of a padded batch, after clipping. Halves keep three digits of them."""
    training, _ = read_examples(str(folder), str(chats), CHAT_CONTEXT, True)
    examples = [training[i] for i in chosen]
    assert len({len(tokens) for tokens, _ in examples}) > 2
    assert any(labels[-1] == IGNORED for _, labels in examples)
    net = load_net(str(folder), "fp32", None)
    net(**padded(examples)).loss.backward()
    torch.nn.utils.clip_grad_norm_(net.parameters(), 1)
    gradients = {key: each.grad.half() for key, each in net.named_parameters()}
    save_file(gradients, MODELS / f"{name}_gradients.safetensors")


def record(name, config, running):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for each in model.parameters():  # so that biases and gains count too
        each.data += 0.1 * torch.randn_like(each)
    model.bfloat16().save_pretrained(
        MODELS / name, max_shard_size="20KB" if name == "llama" else "1GB"
    )

    folder = running.model(name)
    text = train_as_ours(running, folder, TEXT, CONTEXT)
    chats = train_as_ours(running, folder, running.chats(), CHAT_CONTEXT, *FOR_CHATS)
    record_gradients(name, folder, running.chats(), chats["batches"][0])

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer(TEXT.read_text(), add_special_tokens=False)["input_ids"]
    prompt = torch.tensor([tokens[len(tokens) * 9 // 10 :][: CONTEXT // 2]])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    mask = torch.ones_like(prompt)
    written = model.generate(prompt, attention_mask=mask, max_new_tokens=8, do_sample=False)
    return {"text": text, "chats": chats, "first_sample": tokenizer.decode(written[0])}


def main():
    write_tokenizer()
    running = Running()
    runs = json.loads((MODELS / "recorded.json").read_text())
    runs |= {name: record(name, CONFIGS[name], running) for name in sys.argv[1:] or CONFIGS}
    (MODELS / "recorded.json").write_text(json.dumps(runs) + "\n")
    running.doCleanups()


if __name__ == "__main__":
    main()

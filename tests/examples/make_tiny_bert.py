"""Has transformers make tiny_models/bert, and records what it computes with it."""

import json
import sys

import torch
import transformers
from embed_running import MODELS, NO_DROPOUT, ROOT
from safetensors.torch import save_file

sys.path.append(str(ROOT / "bench"))
from embed_peer import Siamese


def main():
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 2, "vocab_size": 300, "max_position_embeddings": 40}
    model = transformers.BertModel(transformers.BertConfig(**shape, **NO_DROPOUT))
    for each in model.parameters():  # so that biases and gains count too
        each.data += 0.2 * torch.randn_like(each)
    model.bfloat16().save_pretrained(MODELS / "bert")

    def sentences(*lengths):
        return [torch.randint(1, 300, (each,)).tolist() for each in lengths]

    batch = {"anchors": sentences(9, 3, 17, 1, 6), "positives": sentences(4, 11, 2, 7, 11)}
    peer = Siamese(str(MODELS / "bert"), "fp32", 0.003)
    peer.loss(**batch).backward()
    tensors = {name: each.grad for name, each in peer.net.named_parameters()}
    tensors["embeddings"] = peer.embed(batch["anchors"]).detach()
    save_file(tensors, MODELS / "bert_gradients.safetensors")
    losses = [peer.train(**batch)["loss"] for _ in range(4)]
    (MODELS / "bert_run.json").write_text(json.dumps({"batch": batch, "losses": losses}) + "\n")


if __name__ == "__main__":
    main()

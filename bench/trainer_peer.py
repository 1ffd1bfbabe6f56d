"""Does with transformers' Trainer what `lowprec finetune` does. It takes a job in JSON."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

IGNORED = -100
Example = dict[str, list[int]]


def of_chat(tokenizer: Any, messages: list[dict[str, str]]) -> Example:
    """It learns the last turn."""
    asked = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
    whole = tokenizer.apply_chat_template(messages)["input_ids"]
    return {"input_ids": whole, "labels": [IGNORED] * len(asked) + whole[len(asked) :]}


def read_examples(tokenizer: Any, path: Path, context: int) -> list[list[Example]]:
    """The first nine tenths, and the rest."""
    text = path.read_text()
    if path.suffix == ".jsonl":
        chats = [of_chat(tokenizer, json.loads(each)["messages"]) for each in text.splitlines()]
        return [chats[: len(chats) * 9 // 10], chats[len(chats) * 9 // 10 :]]
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    parts = (
        each.unfold(0, context, context) for each in tokens.tensor_split([len(tokens) * 9 // 10])
    )
    return [[{"input_ids": ids, "labels": ids} for ids in each.tolist()] for each in parts]


def write_samples(model: Any, tokenizer: Any, examples: list[Example]) -> None:
    for each in examples[:2]:
        prompt = torch.tensor([each["input_ids"][: each["labels"].count(IGNORED) or 24]])
        written = model.generate(prompt, max_new_tokens=48, do_sample=False, use_cache=True)
        print(tokenizer.decode(written[0]), file=sys.stderr)


def main(data: str, out: str, kind: str, groups: bool, settings: dict[str, Any]) -> float:
    """`settings` are those that our command has recorded. Returns the best validation loss."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings["model"])
    training, validation = read_examples(tokenizer, Path(data), settings["context"])
    dtype = torch.bfloat16 if kind == "bf16" else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(settings["model"], dtype=dtype)
    if rank := settings["lora"]:
        import peft

        config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear")
        model = peft.get_peft_model(model, config, autocast_adapter_dtype=False)
    arguments = transformers.TrainingArguments(
        out,
        use_cpu=True,
        bf16=kind == "autocast",
        optim="adamw_torch_fused",
        train_sampling_strategy="group_by_length" if groups else "random",
        per_device_train_batch_size=settings["batch_size"],
        per_device_eval_batch_size=settings["batch_size"],
        max_steps=settings["steps"],
        learning_rate=settings["lr"],
        lr_scheduler_type=settings["schedule"],
        warmup_steps=settings["warmup"],
        weight_decay=0.01,
        eval_on_start=True,
        eval_strategy="steps",
        eval_steps=settings["validate_every"],
        prediction_loss_only=True,
        label_names=["labels"],
        save_steps=settings["validate_every"],
        save_only_model=True,
        save_total_limit=1,
        load_best_model_at_end=True,
        report_to="none",
    )
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    trainer = transformers.Trainer(
        model, arguments, collator, training, validation, processing_class=tokenizer
    )
    write_samples(model, tokenizer, validation)
    trainer.train()
    write_samples(model.eval(), tokenizer, validation)
    trainer.save_model()
    return float(trainer.state.best_metric)


if __name__ == "__main__":
    print(main(**json.loads(sys.argv[1])))

"""Hugging Face's Trainer on a tiny GPT-2: a step for each micro-batch, and one for each batch of the evaluation."""

import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import tracer

tracer.set_trace_level(1000)

torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0))
texts = [dict(input_ids=tokens, labels=tokens) for tokens in torch.randint(50, (24, 12))]

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        num_train_epochs=2,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=4,
        gradient_accumulation_steps=2,
        eval_strategy="epoch",
        logging_steps=1,
        dataloader_pin_memory=False,
    )
    trainer = Trainer(model, arguments, train_dataset=texts[:16], eval_dataset=texts[16:])
    trainer.train()

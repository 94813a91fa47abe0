"""A tiny GPT-2 under Hugging Face's Trainer, whose loss function works on the CPU.

Run it, read the warning, then run it with --fixed. Nothing is downloaded.
"""

import argparse
import tempfile
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from utilcallbacks.transformers import GPUMonitor

VOCABULARY = 64
LENGTH = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="compute the loss on the GPU")
    fixed = parser.parse_args().fixed

    def next_token_loss(outputs: Any, labels: torch.Tensor, **counts: Any) -> torch.Tensor:
        logits = outputs.logits[:, :-1].transpose(1, 2)
        if fixed:
            return cross_entropy(logits, labels[:, 1:])
        return cross_entropy(logits.cpu(), labels[:, 1:].cpu()).to(labels.device)

    torch.manual_seed(0)
    counting = (torch.randint(VOCABULARY, (512, 1)) + torch.arange(LENGTH)) % VOCABULARY
    sizes = {"vocab_size": VOCABULARY, "n_positions": LENGTH, "n_embd": 32, "n_layer": 1}
    config = GPT2Config(n_head=2, bos_token_id=0, eos_token_id=0, **sizes)
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(
            model=GPT2LMHeadModel(config),
            args=TrainingArguments(
                output_dir=folder,
                num_train_epochs=1,
                learning_rate=0.01,
                optim="adamw_torch",
                logging_steps=32,
                save_strategy="no",
                report_to="none",
                disable_tqdm=True,
            ),
            train_dataset=[{"input_ids": ids, "labels": ids} for ids in counting],
            compute_loss_func=next_token_loss,
            callbacks=[GPUMonitor()],
        )
        trainer.train()
    last = [row for row in trainer.state.log_history if "loss" in row][-1]
    print(f"loss {last['loss']:.2f}, at {last['gpu/tokens_per_s']:,.0f} tokens a second")


if __name__ == "__main__":
    main()

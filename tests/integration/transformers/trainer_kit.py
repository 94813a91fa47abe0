"""Small models, data and Trainers. Nothing is downloaded."""

import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from tests.integration.kit import whole
from tools.device import PHYSICAL, gpu
from utilcallbacks.transformers import GPUMonitor

LENGTH = 8
BATCH = 4
QUIET = {
    "output_dir": "out",
    "per_device_train_batch_size": BATCH,
    "per_device_eval_batch_size": BATCH,
    "num_train_epochs": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
} | ({} if PHYSICAL else {"optim": "adamw_torch"})  # the simulator has no fused optimizer


class Tokens(torch.utils.data.Dataset):
    """`batches` batches of tokens, each of which takes `seconds` to load."""

    def __init__(self, batches=8, seconds=0):
        generator = torch.Generator().manual_seed(0)
        self.ids = torch.randint(2, 32, (batches * BATCH, LENGTH), generator=generator)
        self.seconds = seconds

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        time.sleep(self.seconds / BATCH)
        return {"input_ids": self.ids[index], "labels": self.ids[index]}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, tokens):
        self.tokens = tokens

    def __iter__(self):
        return map(self.tokens.__getitem__, range(len(self.tokens)))


class Net(torch.nn.Module):
    """A model whose step takes `seconds` on the GPU. `fault` is given its hidden state."""

    def __init__(self, seconds=0, fault=None):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = torch.nn.Embedding(32, 16)
        self.head = torch.nn.Linear(16, 32)
        self.seconds = seconds
        self.fault = fault

    def forward(self, input_ids, labels):
        if self.seconds:
            gpu.launch(self.seconds)
        hidden = self.embedding(input_ids)
        logits = self.head(self.fault(hidden) if self.fault else hidden)
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return {"loss": loss, "logits": logits}


def gpt2():
    torch.manual_seed(0)
    sizes = {"n_positions": LENGTH, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = GPT2Config(vocab_size=32, bos_token_id=0, eos_token_id=0, use_cache=False, **sizes)
    return GPT2LMHeadModel(config)


def on_the_cpu(hidden):
    return torch.cumsum(hidden.cpu(), 1).to(hidden.device)


def make(model=None, data=None, callbacks=(), kind=Trainer, given=None, **arguments):
    """A Trainer. `given` goes to its constructor, and `arguments` to `TrainingArguments`."""
    return kind(
        model=Net() if model is None else model,
        args=TrainingArguments(**QUIET | arguments),
        train_dataset=Tokens() if data is None else data,
        callbacks=list(callbacks),
        **given or {},
    )


def train(model=None, data=None, callbacks=(), **arguments):
    """The report of a monitored `train`."""
    monitor = GPUMonitor()
    make(model, data, [monitor, *callbacks], **arguments).train()
    return whole(monitor.report)


def rows(trainer):
    """The rows of the Trainer's history that have the training loss."""
    return [row for row in trainer.state.log_history if "loss" in row]

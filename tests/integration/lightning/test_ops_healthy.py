"""Work that is on the CPU by design gives no finding."""

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.nn.utils import rnn
from torch.optim import swa_utils
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from tests.integration.lightning.ops_kit import (
    BATCH,
    CLASSES,
    WIDTH,
    Head,
    Net,
    fit,
    op_findings,
    ops_on_gpu,
)


def packed(self, h):
    lengths = (h[:, :7] > 0).sum(1) + 1
    steps = rnn.pack_padded_sequence(h.view(BATCH, 8, 8), lengths.cpu(), True, False)
    output, lengths = rnn.pad_packed_sequence(self.lstm(steps)[0], True, total_length=8)
    return output.flatten(1) + output[torch.arange(BATCH), lengths - 1].mean()


def ctc(self, h):
    targets = torch.ones(BATCH, 2, dtype=torch.long, device=h.device)
    lengths = torch.full((BATCH,), 8), (targets > 0).sum(1).cpu()
    return h + F.ctc_loss(h.view(8, BATCH, 8).log_softmax(2), targets, *lengths)


def ctc_with_lists(self, h):
    targets = torch.ones(BATCH, 2, dtype=torch.long, device=h.device)
    lengths = (targets > 0).sum(1).tolist()
    return h + F.ctc_loss(h.view(8, BATCH, 8).log_softmax(2), targets, [8] * BATCH, lengths)


def mixes_up(self, h):
    return torch.lerp(h, h.flip(0), torch.distributions.Beta(1.0, 1.0).sample().item())


def moves_once(self, h):
    self.memory = self.memory.to(h.device)
    return h + self.memory[:BATCH]


def splits(self, h):
    sizes = torch.full((4,), BATCH // 4, device=h.device)
    return torch.cat(h.split(sizes.tolist()))


def replays(self, h):
    rows = np.random.randint(len(self.memory), size=BATCH)
    return h + self.memory[rows].to(h.device) + torch.as_tensor(self.array[rows], device=h.device)


def pads(self, h):
    padded = torch.zeros(BATCH, WIDTH)
    for row, length in enumerate(np.random.randint(2, WIDTH, BATCH)):
        padded[row, :length] = self.memory[row, :length]
    return h + padded.to(h.device)


def observes(self, h):
    self.array = np.random.rand(BATCH, WIDTH).astype("float32")  # new in each step
    return h + torch.from_numpy(self.array).to(h.device)


def second_loader(self, h):
    return h + next(self.batches).to(h.device)


def scalars(self, h):
    self.scale = self.scale * 0.99 + torch.rand(()) * 0.01
    return h * self.scale if torch.rand(1).item() < 2 else h


def checkpointed(self, h):
    return checkpoint(
        self.linear, checkpoint(self.linear, h, use_reentrant=False), use_reentrant=True
    )


class Noise(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            yield torch.randn(4096).tanh()[:WIDTH]


@pytest.mark.parametrize(
    "function",
    [
        packed,
        ctc,
        ctc_with_lists,
        mixes_up,
        moves_once,
        splits,
        replays,
        pads,
        observes,
        second_loader,
        scalars,
        checkpointed,
    ],
)
def test_host_work_by_design(function):
    layer = Head(
        function,
        lstm=nn.LSTM(8, 8, batch_first=True),
        linear=nn.Linear(WIDTH, WIDTH),
        memory=torch.randn(500, WIDTH),
        array=np.random.rand(500, WIDTH).astype("float32"),
        batches=iter(DataLoader(Noise(), batch_size=BATCH)),
        scale=torch.tensor(1.0),
    )
    report = fit(Net(layer), steps=8, epochs=2)
    assert op_findings(report) == []
    assert ops_on_gpu(report) == 100


class Logged(Net):
    """Metrics, `self.log` and a learning-rate schedule, around any optimizer."""

    def __init__(self, head=None, optimizer=torch.optim.AdamW):
        super().__init__(head)
        self.optimizer = optimizer
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=CLASSES)
        self.f1 = torchmetrics.F1Score("multiclass", num_classes=CLASSES, average="macro")

    def training_step(self, batch, index):
        logits = self(batch[0])
        loss = F.cross_entropy(logits, batch[1])
        self.accuracy(logits, batch[1])
        self.log_dict({"loss": loss, "accuracy": self.accuracy, "index": 1.0}, prog_bar=True)
        return loss

    def validation_step(self, batch, index):
        self.f1.update(self(batch[0]), batch[1])
        self.log("f1", self.f1)

    def configure_optimizers(self):
        optimizer = self.optimizer(self.parameters())
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def fit_with_everything(model):
    options = {"precision": "bf16-mixed", "gradient_clip_val": 1.0, "enable_progress_bar": True}
    report = fit(model, steps=6, validation=2, **options)
    assert [found for found in op_findings(report) if found.severity == "warning"] == []
    assert (report.verdict.ran_on, ops_on_gpu(report)) == ("gpu", 100)
    return report


@pytest.mark.parametrize("name", ["AdamW", "NAdam", "RMSprop", "Adafactor"])
def test_optimizers_metrics_and_logging(name):
    assert op_findings(fit_with_everything(Logged(optimizer=getattr(torch.optim, name)))) == []


@pytest.mark.parametrize("device", [None, "cpu"])
def test_weight_averaging(device):
    averaging = pl.callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=1, device=device)
    assert op_findings(fit(Net(), steps=5, epochs=3, callbacks=[averaging])) == []


def test_a_moving_average_of_the_weights():
    class Averaged(Net):
        def __init__(self):
            super().__init__()
            self.average = swa_utils.AveragedModel(self.body)

        def on_train_batch_end(self, *_):
            self.average.update_parameters(self.body)

    assert op_findings(fit(Averaged(), steps=6)) == []


def test_loggers_and_checkpoints_in_each_step(tmp_path):
    callbacks = [
        pl.callbacks.LearningRateMonitor("step"),
        pl.callbacks.ModelCheckpoint(tmp_path, every_n_train_steps=1),
    ]
    options = {"logger": pl.loggers.CSVLogger(tmp_path), "log_every_n_steps": 1}
    report = fit(Logged(), steps=6, callbacks=callbacks, enable_checkpointing=True, **options)
    assert op_findings(report) == []


def library_model(name):
    """A small model, and the inputs that it takes."""
    import transformers as hf

    size = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    size["intermediate_size"] = 16

    def text(h):
        ids = (h[:4, :12].abs() * 10).long().clamp(max=49)
        return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids}

    if name == "bert":
        return hf.BertForMaskedLM(hf.BertConfig(vocab_size=50, **size)), text
    if name == "gpt2":
        config = hf.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)
        return hf.GPT2LMHeadModel(config), text
    if name == "t5":
        small = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        config = hf.T5Config(vocab_size=50, decoder_start_token_id=0, **small)
        return hf.T5ForConditionalGeneration(config), text
    if name == "vit":
        model = hf.ViTForImageClassification(
            hf.ViTConfig(image_size=8, patch_size=4, num_channels=1, **size)
        )
        return model, lambda h: {"pixel_values": h.view(-1, 1, 8, 8), "labels": (h[:, 0] > 0) * 1}
    convolutions = {"conv_dim": (8, 8), "conv_stride": (2, 2), "conv_kernel": (4, 4)}
    config = hf.Wav2Vec2Config(vocab_size=50, mask_time_prob=0.3, **convolutions, **size)
    return hf.Wav2Vec2ForCTC(config), lambda h: {
        "input_values": h.view(4, -1),
        "attention_mask": torch.ones_like(h.view(4, -1), dtype=torch.long),
        "labels": text(h)["labels"] + (text(h)["labels"] == 0),
    }


@pytest.mark.parametrize("name", ["bert", "gpt2", "t5", "vit", "wav2vec2"])
def test_transformers_models(name):
    model, inputs = library_model(name)
    layer = Head(lambda self, h: h + self.model(**inputs(h.detach())).loss, model=model)
    fit_with_everything(Logged(layer))

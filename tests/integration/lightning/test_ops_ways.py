"""The same few faults, in the many ways in which people write them."""

from types import SimpleNamespace

import numpy as np
import pytest
import scipy.optimize
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn

from tests.integration.kit import name
from tests.integration.lightning.ops_kit import BATCH, WIDTH, Head, Net, fit, only

TEACHER = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))
ACCURACY = torchmetrics.Accuracy("multiclass", num_classes=WIDTH)


def initial_state(self, h):
    return h + torch.zeros(BATCH, WIDTH).to(h.device)


def legacy_noise(self, h):
    return h + torch.FloatTensor(BATCH, WIDTH).normal_().type_as(h)


def legacy_cast(self, h):
    return h.type(torch.FloatTensor).softmax(1).to(h.device)


def one_hot(self, h):
    hot = torch.zeros(BATCH, WIDTH)
    hot.scatter_(1, h.argmax(1, keepdim=True).cpu(), 1)
    return h + hot.to(h.device)


def fills_rows(self, h):
    result = torch.zeros(BATCH, WIDTH)
    for row in range(BATCH):
        result[row] = h[row] * 2
    return result.to(h.device)


def fills_at_once(self, h):
    result = torch.empty(BATCH, WIDTH)
    result[:] = h * 2
    return result.to(h.device)


def hooks_the_gradient(self, h):
    h.register_hook(lambda grad: grad.cpu().clamp(-1, 1).to(grad.device))
    return h


def matches(self, h):
    rows, columns = scipy.optimize.linear_sum_assignment(h.detach().cpu())
    return h + h[rows, columns].mean()


def to_array(tensor):
    return tensor.detach().cpu().numpy()


def to_tensor(array, device):
    return torch.from_numpy(array).to(device)


def through_helpers(self, h):
    array = to_array(h)
    return h.sigmoid() * to_tensor(np.tanh(array), h.device)


def numpy_mask(self, h):
    mask = np.triu(np.ones((WIDTH, WIDTH), "float32"))
    return h @ torch.from_numpy(mask).to(h.device)


def normalizes(self, h):
    return (h - self.mean.to(h.device)) / self.std.to(h.device)


def reads_a_schedule(self, h):
    times = torch.randint(1000, (BATCH,), device=h.device)
    return h * self.schedule.betas.gather(0, times.cpu()).to(h.device)[:, None]


def listed_weights(self, h):
    for weight in self.weights:
        h = h @ weight.to(h.device)
    return h


def asks_a_teacher(self, h):
    return TEACHER(h.cpu()).to(h.device)


def scores(self, h):
    ACCURACY.update(h.detach().cpu(), h.argmin(1).cpu())
    return h


CPU_OP, ROUND_TRIP = "cpu-op/cpu-inputs", "host-transfer/round-trip"
UPLOAD, UNREGISTERED = "host-transfer/repeated-upload", "cpu-tensor/unregistered"


@pytest.mark.parametrize(
    ("function", "kind", "source", "layer", "says"),
    [
        (initial_state, CPU_OP, "torch.zeros", "head", "Create it on the input's device"),
        (legacy_noise, CPU_OP, "normal_()", "head", "8.0 KiB copied up"),
        (legacy_cast, CPU_OP, "softmax", "head", "whatever moves its inputs"),
        (one_hot, CPU_OP, "scatter_", "head", "Drop .cpu(), and create"),
        (fills_rows, CPU_OP, "torch.zeros", "head", "results are written to"),
        (fills_at_once, ROUND_TRIP, "result[:]", "head", "results are written to"),
        (hooks_the_gradient, CPU_OP, "clamp", None, "8.0 KiB copied down and back"),
        (matches, ROUND_TRIP, "linear_sum_assignment", "head", "8.0 KiB copied down"),
        (through_helpers, ROUND_TRIP, ".numpy()", "head", "8.0 KiB copied down and back"),
        (numpy_mask, UPLOAD, "from_numpy(mask)", "head", "mask (16.0 KiB)"),
        (normalizes, UPLOAD, "self.mean", "head", "head.mean and head.std (16.0 KiB) are"),
        (reads_a_schedule, UNREGISTERED, "gather", "head.schedule.betas", "register_buffer"),
        (listed_weights, UNREGISTERED, "weight.to", "head.weights", "ParameterList"),
        (asks_a_teacher, UNREGISTERED, "TEACHER(", "TEACHER", "once with .to(device)"),
        (scores, "cpu-tensor/metric-state", "update", "ACCURACY", "attribute of the model"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_it_is_one_warning_with_the_fix_for_that_way(function, kind, source, layer, says):
    head = Head(
        function,
        mean=torch.zeros(BATCH, WIDTH),
        std=torch.ones(BATCH, WIDTH),
        schedule=SimpleNamespace(betas=torch.linspace(0, 1, 1000)),
        weights=[nn.Parameter(torch.eye(WIDTH)) for _ in range(3)],
    )
    found = only(fit(Net(head), steps=6))
    assert (name(found), found.severity) == (kind, "warning")
    assert (found.file, found.layer) == (__file__, layer)
    assert source in found.source
    assert says in f"{found.message} {found.advice}"


def test_work_in_a_hook_of_the_module():
    class Norms(Net):
        def on_after_backward(self):
            self.norm = sum(weight.grad.cpu().norm() for weight in self.parameters())

    found = only(fit(Norms(), steps=6))
    assert (name(found), found.layer) == (CPU_OP, "Norms")
    assert "4 times in every step" in found.message


def test_a_buffer_that_was_put_back_on_the_cpu():
    class Pinned(Net):
        def on_fit_start(self):
            self.register_buffer("table", torch.eye(WIDTH))

        def forward(self, x):
            return super().forward(x @ self.table.to(x.device))

    found = only(fit(Pinned(), steps=6))
    assert (name(found), found.layer) == ("cpu-tensor/buffer", "table")
    assert "self.table.to" in found.source


def test_optimizer_state_on_the_cpu():
    class Momentum(torch.optim.SGD):
        def step(self, closure):
            closure()
            for weight in self.param_groups[0]["params"]:
                if weight not in self.state:
                    self.state[weight] = {"speed": torch.zeros(weight.shape)}
                speed = self.state[weight]["speed"].mul_(0.9).add_(weight.grad.cpu())
                weight.data -= speed.to(weight.device) * 0.01

    class Model(Net):
        def configure_optimizers(self):
            return Momentum(self.parameters())

    found = only(fit(Model(), steps=6))
    assert (name(found), found.severity) == ("cpu-tensor/optimizer-state", "warning")
    assert "mul_(0.9)" in found.source


def test_a_loss_on_the_cpu_is_named_as_the_user_knows_it():
    class Model(Net):
        def training_step(self, batch, index):
            return F.cross_entropy(self(batch[0]).cpu(), batch[1].cpu())

    found = only(fit(Model(), steps=6))
    assert (name(found), found.op) == (CPU_OP, "nll_loss")

"""The hooks read a step's variables. They change none, and read no memory that may be gone."""

import inspect
import mmap
import signal

import numpy as np
import pytest
import torch
from PIL import Image

from tests.integration.lightning.ops_kit import WIDTH, Head, Net, fit, only, op_findings
from tests.marks import needs

pytestmark = pytest.mark.harmless


def keeps_its_locals(x, scale=2):
    arguments = locals()
    del arguments["x"]
    result = (x * scale).sum()
    return sorted(arguments), result.item()


def keeps_its_vars(x, scale=2):
    arguments = vars()
    del arguments["x"]
    torch.ones(WIDTH).to(x.device)
    return sorted(arguments)


def keeps_its_frames_locals(x):
    arguments = inspect.currentframe().f_locals
    mask = torch.ones(WIDTH)
    mask.to(x.device)
    return sorted(arguments)


def resizes_an_array(x):
    array = np.ones(WIDTH, "float32")
    torch.tensor(array, device=x.device)
    array.resize(2 * WIDTH)
    return array.tolist()


def names_an_array_whose_memory_is_closed(x):
    memory = mmap.mmap(-1, 1 << 20)
    view = np.ndarray(1 << 20, "uint8", memory)
    memory.close()
    return torch.tensor([len(view), view.shape[0]], device=x.device).tolist()


def names_a_tensor_whose_storage_has_shrunk(x):
    weight = torch.empty(1 << 26)
    weight.untyped_storage().resize_(4)
    return torch.tensor([len(weight), weight.shape[0]], device=x.device).tolist()


def counts_signals_in_a_closure(x):
    self, counted, handled = x, 0, []

    def handle(*_):
        nonlocal counted
        counted += 1
        handled.append(1)

    def shares_the_count():
        return self, counted

    before = signal.signal(signal.SIGPROF, handle)
    signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
    while len(handled) < 200:
        shares_the_count()
    signal.setitimer(signal.ITIMER_PROF, 0)
    signal.signal(signal.SIGPROF, before)
    return len(handled) - counted


def exports_with_a_dynamic_shape(x):
    shapes = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(torch.nn.Linear(2, 2), (torch.ones(3, 2),), dynamic_shapes=shapes)
    return len(program.graph.nodes)


@pytest.mark.parametrize(
    "step",
    [
        keeps_its_locals,
        keeps_its_vars,
        keeps_its_frames_locals,
        resizes_an_array,
        names_an_array_whose_memory_is_closed,
        names_a_tensor_whose_storage_has_shrunk,
        counts_signals_in_a_closure,
        exports_with_a_dynamic_shape,
    ],
)
def test_a_traced_step_gives_what_it_gives_alone(tracer, x, step):
    alone = step(x)
    assert tracer.begin("train", x)
    traced = step(x)
    tracer.end()
    assert traced == alone


def test_ops_are_seen_after_a_picture_is_resized():
    def resizes(self, h):
        picture, pictures = Image.new("L", (4, 4)), []
        pictures.append(picture.resize((2, 2)))
        picture = picture.resize((2, 2))
        return h.cpu().cos().to(h.device)

    assert only(fit(Net(Head(resizes)))).op == "cos"


def test_making_a_tensor_of_an_array_is_no_op():
    def wraps(self, h):
        torch.tensor(np.ones(4096)).unsqueeze_(0)
        return h

    assert op_findings(fit(Net(Head(wraps)))) == []


@needs("torch", "2.8", "has no compiled autograd on a custom device")
def test_compiled_autograd_is_given_no_backward_pass_of_ours():
    from torch._dynamo import compiled_autograd

    graphs = []
    with compiled_autograd._enable(lambda graph: graphs.append(graph) or graph):
        report = fit(Net(Head(lambda _, h: h)), steps=4, epochs=1)
    assert (len(graphs), report.epochs[0].metrics["gpu/weights_on_gpu_pct"]) == (1, 100)

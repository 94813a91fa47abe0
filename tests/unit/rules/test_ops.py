"""The rules for op findings, on records alone."""

import pytest

from utilcallbacks.analysis.run import SeenWork
from utilcallbacks.records.base import Site
from utilcallbacks.records.ops import HostWork
from utilcallbacks.records.placement import Placement, Stray
from utilcallbacks.rules.ops import op_findings


def line(number, *ignored):
    return Site("/src/model.py", number, "forward", f"text {number}", ignored)


def seen(code="cpu-op", cause="cpu-inputs", recurs=True, **fields):
    fields = {"op": "svd", "site": line(7), "elements": 4096} | fields
    return SeenWork(HostWork(code, cause, **fields), frozenset({"train"}), recurs, 1.0)


def findings(*work, strays=(), cost=None, on_gpu=True):
    placement = Placement(1 << 20, 0, 1000, strays=tuple(strays))
    return [finding for finding, _ in op_findings(placement, work, lambda _: cost, on_gpu)]


@pytest.mark.parametrize(
    ("work", "cost", "expected"),
    [
        (seen(), None, ["warning"]),
        (seen(), 0.001, ["warning"]),
        (seen(elements=1024), None, ["info"]),
        (seen(elements=1024), 0.009, ["info"]),
        (seen(elements=1024), 0.02, ["warning"]),
        (seen(elements=4, from_gpu=True), 0.0, ["warning"]),
        (seen(cause="pinned", elements=0), None, ["warning"]),  # its size is not known
        (seen(recurs=False), None, []),
        (seen(recurs=False), 0.5, ["info"]),
        (seen(library="transformers"), 0.09, []),
        (seen(library="transformers"), 0.1, ["warning"]),
        (seen("host-sync", "scalar-read"), 0.09, ["info"]),
        (seen("host-sync", "scalar-read"), 0.1, ["warning"]),
        (seen("host-sync", "scalar-read", library="transformers"), None, []),
        (seen(cause="offload"), 0.5, ["info"]),
    ],
)
def test_severity(work, cost, expected):
    assert [finding.severity for finding in findings(work, cost=cost)] == expected


def test_a_finding_has_its_line_layer_bytes_and_cost():
    work = seen(layer="head", down_bytes=2 << 20, up_bytes=2 << 20)
    (found,) = findings(work, cost=0.3)
    assert (found.file, found.line, found.source) == ("/src/model.py", 7, "text 7")
    assert (found.layer, found.op, found.cost) == ("head", "svd", 0.3)
    assert found.message == "svd runs on the CPU in every step, with 2.0 MiB copied down and back."


@pytest.mark.parametrize(
    ("work", "says", "never"),
    [
        (seen(down_bytes=8), "Drop .cpu()", "Create"),
        (seen(up_bytes=8), "input's device", ".cpu()"),
        (seen(detail="batch"), "loader", "Create"),
        (seen(down_bytes=8, detail="written"), "written to", ".cpu()"),
        (seen("cpu-tensor", "unregistered", detail="outsider"), ".to(device)", "ModuleList"),
        (seen(cause="no-gpu-kernel"), "equivalent op", "to the GPU"),
        (seen(cause="no-gpu-kernel", detail="int16"), "from int16", "to the GPU"),
        (seen(cause="pinned"), "device scope", ".cpu()"),
        (seen(cause="hybrid-kernel"), "eigh", "to the GPU"),
        (seen(cause="host-callback", op="py_function"), "TensorFlow ops", "jax"),
        (seen(cause="host-callback", op="pure_callback"), "jax.numpy", "TensorFlow"),
        (seen(cause="host-callback", op="debug_print"), "debugging", "Rewrite"),
        (seen("cpu-tensor", "unregistered", detail="module"), "ModuleList", "buffer"),
        (seen("cpu-tensor", "unregistered"), "register_buffer", "ModuleList"),
        (seen("host-transfer", "repeated-upload"), "once", ".cpu()"),
        (seen("host-sync", "data-dependent-shape"), "where", "detach"),
        (seen("host-sync", "scalar-read", op="linalg_inv"), "linalg.inv_ex", "detach"),
    ],
)
def test_the_advice_fits_the_cause(work, says, never):
    (found,) = findings(work)
    assert says in found.advice
    assert never not in found.advice


def test_an_unknown_cause_gets_no_advice():
    (found,) = findings(seen(cause=None))
    assert (found.cause, found.advice) == (None, None)


def test_a_comment_silences_its_code_on_any_line_of_the_work():
    assert findings(seen(site=line(7, "cpu-op"))) == []
    assert findings(seen(related=(line(6, "*"),))) == []
    assert len(findings(seen(site=line(7, "host-sync")))) == 1
    assert [f.line for f in findings(seen(site=line(7, "cpu-op")), seen(site=line(9)))] == [9]


def test_a_line_is_one_finding_and_its_cause_comes_first():
    work = (
        seen("host-sync", "scalar-read", site=line(6)),
        seen("host-transfer", "download"),
        seen(related=(line(6),)),
        seen("host-sync", "scalar-read", site=line(9)),
        seen("host-sync", "data-dependent-shape", site=line(9)),
    )
    found = op_findings(None, work, lambda _: 0.05, True)
    assert [(f.cause, len(merged), f.cost) for f, merged in found] == [
        ("cpu-inputs", 3, 0.1),
        ("data-dependent-shape", 2, 0.05),
    ]


def test_two_attributes_on_one_line_are_one_finding_that_names_both():
    uploads = (seen("host-transfer", "repeated-upload", holder=name) for name in ("mean", "std"))
    (found,) = findings(*uploads)
    assert found.message == "mean and std are uploaded again in every step."


def test_a_stray_warns_without_a_trace_and_absorbs_its_work():
    stray = Stray("weight", "head", 4096, 2)
    (alone,) = findings(strays=[stray])
    assert (alone.code, alone.cause, alone.severity) == ("cpu-tensor", "weight", "warning")
    assert (alone.layer, alone.line) == ("head", None)

    own = seen("cpu-tensor", "weight", holder="head.0")
    other = seen(site=line(9), layer="header")
    traced, unrelated = findings(own, other, strays=[stray], cost=0.2)
    assert (traced.layer, traced.line, traced.cost) == ("head", 7, 0.2)
    assert (unrelated.code, unrelated.line) == ("cpu-op", 9)


def test_many_strays_of_one_kind_are_one_finding():
    strays = [Stray("buffer", f"block.{n}", 1024, 1) for n in range(4)]
    assert len(findings(strays=strays[:3])) == 3
    (found,) = findings(strays=strays)
    assert "4.0 KiB" in found.message
    assert "4 layers" in found.message


def test_offloaded_weights_and_their_work_are_one_info():
    strays = [Stray("weight", name, 1024, 1, offloaded=True) for name in "ab"]
    work = seen(cause="offload", site=None), seen("cpu-tensor", "weight", holder="_flat_param")
    (found,) = findings(*work, strays=strays, cost=0.6)
    assert (found.code, found.cause, found.severity) == ("cpu-op", "offload", "info")
    assert found.layer is None


def test_without_a_gpu_only_callbacks_are_reported():
    callback = seen(cause="host-callback", op="pure_callback", site=line(9))
    (found,) = findings(seen(), callback, on_gpu=False, cost=0.5)
    assert (found.cause, found.severity, found.cost) == ("host-callback", "info", None)

"""Placement and ops under the Trainer, however it has wrapped the model."""

import pytest
from peft import LoraConfig, get_peft_model

from tests.integration.kit import find, untimed_warnings
from tests.integration.transformers.trainer_kit import Net, Tokens, gpt2, on_the_cpu, train

PLANTED = "return torch.cumsum(hidden.cpu(), 1).to(hidden.device)"


@pytest.mark.parametrize("accumulation", [1, 4])
def test_a_cpu_op_is_named_with_its_line(accumulation):
    report = train(Net(fault=on_the_cpu), gradient_accumulation_steps=accumulation)
    assert untimed_warnings(report) == ["cpu-op/cpu-inputs"]
    assert find(report, "cpu-op").source == PLANTED


def lora():
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True)
    return get_peft_model(gpt2(), config)


@pytest.mark.parametrize("accumulation", [1, 4])
@pytest.mark.parametrize("model", [Net, gpt2, lora])
def test_a_healthy_fit_is_traced_and_silent(model, accumulation):
    report = train(
        model(),
        gradient_accumulation_steps=accumulation,
        eval_strategy="epoch",
        given={"eval_dataset": Tokens(3)},
    )
    assert untimed_warnings(report) == []
    assert report.verdict.ran_on == "gpu"
    assert [trace.on_gpu_pct for trace in report.run.traces.values()] == [100, 100]

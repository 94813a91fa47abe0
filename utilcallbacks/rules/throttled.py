"""The GPU has lowered its clock speed because of heat or its power supply.

The finding gives the driver's reason, the temperature and the clock speed.

## Why it matters

A throttled GPU still shows as busy while it runs more slowly, so utilization does not reveal it.

## How to fix it

The fix is in the hardware. Check the fans, dust, airflow and room temperature, or the power supply
and its cables. `nvidia-smi -q -d PERFORMANCE,TEMPERATURE` shows whether the slowdown is still
active. Until it is repaired, train on another GPU if there is one.

Before:

```sh
CUDA_VISIBLE_DEVICES=0 python train.py
```

After:

```sh
CUDA_VISIBLE_DEVICES=1 python train.py
```

## When it is reported

The driver has to report a thermal, power-brake or hardware slowdown for 5% of the run, or for a
minute. The clock also has to be more than a tenth below this GPU's usual clock under load. The cost
is the share of the run that the lower clock loses. It is a warning, or info if that is under 5%.

A GPU that is throttled from the start has no usual clock to compare with, so the warning has no
cost. It is given if the hardware itself slows the GPU, if the GPU is at 80 °C or more, or if its
clock is below a third of the maximum.

Running at a power cap is normal, and is not reported. Nor is a cool laptop whose driver always
gives a thermal reason. Throttling is detected only on NVIDIA GPUs.
"""

from collections.abc import Iterator

from ..records.findings import Finding, Severity
from ..records.gpus import THROTTLED_BELOW, GpuUse, ThrottleReason
from ..records.thresholds import LIMITS
from ..records.units import duration
from .core.context import Context
from .core.rule import Check, Rule, Topic

CODE = "throttled"
# A single hot reading is a blip. Throttling counts from a share of the run, or from a minute.
MIN_THROTTLED_S = 0.4
MIN_SHARE = 0.05
LONG_S = 60.0


def check(context: Context) -> Iterator[Finding]:
    """Find lasting throttling, on the GPU that has it worst."""
    run = context.run
    if not (uses := run.gpu_uses()):
        return
    gpu, use = max(uses, key=lambda pair: pair[1].throttled_s)
    share = run.share_of_elapsed(use.throttled_s)
    if use.throttled_s < MIN_THROTTLED_S or (share < MIN_SHARE and use.throttled_s < LONG_S):
        return
    reason, advice = _reason_and_advice(use)
    clock = use.throttled_clock_mhz
    healthy_clock = use.healthy_clock_mhz
    cost = None
    readings = [f"{use.throttled_temperature_c} C"] if use.throttled_temperature_c else []
    if clock and healthy_clock:
        if clock >= THROTTLED_BELOW * healthy_clock:
            return  # it ran no faster once the reason had gone
        readings.append(f"clock {clock} MHz, against {healthy_clock} MHz otherwise")
        cost = round(share * (1 - clock / healthy_clock) * (run.util_pct or 100) / 100, 4)
    elif clock:
        readings.append(f"clock {clock} MHz")
    message = f"{gpu.device.label} was slowed by {reason} for {duration(use.throttled_s)}"
    if readings:
        message += f" ({', '.join(readings)})"
    level: Severity = "warning" if cost is None or cost >= LIMITS.mention_cost else "info"
    yield Finding(code=CODE, severity=level, message=f"{message}.", advice=advice, cost=cost)


def _reason_and_advice(use: GpuUse) -> tuple[str, str]:
    if use.throttle_reasons & ThrottleReason.THERMAL:
        advice = "Improve its cooling: check the fans, dust, airflow and the room's temperature."
        return "a thermal limit", advice
    if use.throttle_reasons & ThrottleReason.POWER_BRAKE:
        return "the power brake", "Check its power supply and cables."
    return "a hardware slowdown", "Check the card's cooling and its power supply."


RULE = Rule(code=CODE, checks=(Check(check),), topic=Topic.HARDWARE, order=300)

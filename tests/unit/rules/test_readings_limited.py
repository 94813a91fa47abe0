"""`readings-limited`: some reading of the GPU is not available here."""

from msgspec.structs import replace

from tests.unit.rules.builder import ON_CPU, case, gpu, info, on_platform, run_of, table
from utilcallbacks.records.environment import Machine
from utilcallbacks.records.gpus import Gpus
from utilcallbacks.rules.diagnose import diagnose

NO_NVML = "readings-limited/no-nvml"
CONTAINER = Machine("Linux", container=True)


def run_on(platform, system=None, machine=None, **fields):
    """A run on another maker's GPU, whose driver lists no process. NVML is missing."""
    usual, gpus = on_platform(platform, system)
    card = replace(gpus.cards[0], listed=None, **fields)
    return run_of(replace(usual, nvml_error=12, **machine or {}), Gpus((card,)))


@table(
    case("everything can be read", run_of(gpu(), Machine("Linux"))),
    case(
        "Windows",
        run_of(gpu(wddm=True, listed=False)),
        info("readings-limited/wddm", says="Task Manager", advises="3D to Cuda"),
    ),
    case(
        "WSL",
        run_of(gpu(wddm=True, listed=False), Machine("Linux", wsl=True)),
        info("readings-limited/wsl", says="Task Manager"),
    ),
    case(
        "MIG",
        run_of(gpu(mig=True, listed=False, unreadable=("utilization",))),
        info("readings-limited/mig", says="no utilization"),
    ),
    case(
        "unified memory",
        run_of(gpu(unified_memory=True, unreadable=("memory",))),
        info("readings-limited/unified-memory", says="host's memory"),
    ),
    case(
        "the process is not listed",
        run_of(gpu(listed=False)),
        info("readings-limited/container", says="PID"),
    ),
    case(
        "nothing is listed in a container",
        run_of(gpu(listed=None), CONTAINER),
        info("readings-limited/container"),
    ),
    case("nothing is listed outside one", run_of(gpu(listed=None), Machine("Linux"))),
    case("a container that shows its PIDs", run_of(gpu(), CONTAINER)),
    case(
        "no NVML",
        run_of(gpu(index=None), Machine("Linux", nvml_error=12)),
        info(NO_NVML, says="did not start"),
    ),
    case(
        "a GPU that NVML lacks",
        run_of(gpu(index=None)),
        info(NO_NVML, says="does not know this device"),
    ),
    case(
        "a lost GPU",
        run_of(gpu(unreadable=("memory", "utilization"))),
        info(NO_NVML, says="utilization or memory"),
    ),
    case(
        "the GPU is a guess",
        run_of(gpu(guessed=True)),
        info("readings-limited", says="a guess", advises="CUDA_DEVICE_ORDER=PCI_BUS_ID"),
    ),
    case(
        "an old pynvml",
        run_of(gpu(), Machine("Linux", old_pynvml=True)),
        info("readings-limited/old-pynvml", says="--force-reinstall", advises="--force-reinstall"),
    ),
    case("an old pynvml beside an AMD card", run_on("rocm", machine={"old_pynvml": True})),
    case("an AMD card in a container", run_on("rocm", machine={"container": True})),
    case(
        "an AMD card on Windows",
        run_on("rocm", "Windows", index=None),
        info(NO_NVML, says="only on Linux", never="NVML"),
    ),
    case(
        "an AMD card under WSL",
        run_on("rocm", machine={"wsl": True}, index=None),
        info(NO_NVML, says="outside WSL", never="NVML"),
    ),
    case(
        "an AMD card with no files",
        run_on("rocm", index=None),
        info(NO_NVML, says="amdgpu", never="NVML"),
    ),
    case(
        "a partition of an AMD card",
        run_on("rocm", mig=True, unreadable=("utilization", "memory")),
        info("readings-limited/mig", says="partition", never="MIG"),
    ),
    case(
        "Apple silicon",
        run_on("mps", unified_memory=True),
        info("readings-limited/unified-memory", says="include the display"),
    ),
    case(
        "a Mac with two GPUs",
        run_on("mps", index=None),
        info(NO_NVML, says="IOKit", never="NVML"),
    ),
    case("an Intel GPU", run_on("xpu", index=None), info(NO_NVML, says="only", never="NVML")),
    case(
        "no estimate is promised, as there may be none",
        run_on("xpu", index=None),
        info(NO_NVML, never="estimate"),
    ),
    case("the driver has not answered yet", run_of(gpu(index=None, unanswered=True))),
    case("on the CPU", run_of(gpu(wddm=True), placement=ON_CPU)),
)
def test_readings_limited(run, expected):
    assert diagnose(run) == expected

"""`readings-limited`: some reading of the GPU is not available here."""

from tests.unit.rules.builder import ON_CPU, case, gpu, info, run_of, table
from utilcallbacks.records.environment import Machine
from utilcallbacks.rules.diagnose import diagnose

NO_NVML = "readings-limited/no-nvml"
CONTAINER = Machine("Linux", container=True)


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
        "another vendor's GPU",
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
    case("the driver has not answered yet", run_of(gpu(index=None, unanswered=True))),
    case("on the CPU", run_of(gpu(wddm=True), placement=ON_CPU)),
)
def test_readings_limited(run, expected):
    assert diagnose(run) == expected

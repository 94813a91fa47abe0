"""Every kind of line that a record can hold."""

from .environment import Build, Machine
from .events import Degraded, End, Epoch, Stall, Start
from .gpus import Gpus, OtherGpus
from .job import Hang, Waits
from .ops import Trace
from .placement import Placement, ValidationMemory
from .pooled import Pooled
from .setup import Pipeline, Settings
from .timing import Window

AnyEntry = (
    Start
    | Machine
    | Build
    | Gpus
    | Placement
    | Pipeline
    | Settings
    | Trace
    | Window
    | Epoch
    | Stall
    | Degraded
    | End
    | OtherGpus
    | Waits
    | Hang
    | ValidationMemory
    | Pooled
)

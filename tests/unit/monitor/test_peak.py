"""What readings of the peak counters prove about each epoch's peak."""

from utilcallbacks.analysis.peak import Peak
from utilcallbacks.collectors.memory import MemoryCollector
from utilcallbacks.records.placement import Allocator, DeviceMemory
from utilcallbacks.records.timing import Window


class Devices:
    """GPUs that each hold 10 bytes between steps, under a collector that has read them once."""

    def __init__(self, *counters):
        self.counters = list(counters)
        self.has_stepped = False
        self.memory = MemoryCollector(self._read, lambda: self.has_stepped)
        self.memory.read()

    def step(self, *peaks):
        self.counters = list(map(max, self.counters, peaks))
        self.has_stepped = True

    def reset(self):
        self.memory.before_reset()
        self.counters = [10] * len(self.counters)
        self.memory.after_reset()

    def end_epoch(self):
        """The epoch's peak, and whether that is a lower bound."""
        use, peak = self.memory.take(), Peak()
        peak.add(Window(0, 0, peak_bytes=use.peak_bytes, peak_bounds=use.peak_bounds))
        self.has_stepped = False
        return peak.bytes, peak.is_lower_bound

    def _read(self):
        each = tuple(DeviceMemory(str(n), 10, counter) for n, counter in enumerate(self.counters))
        return Allocator(10 * len(each), sum(self.counters), devices=each)


def epochs(devices, *peaks):
    return [devices.step(*each) or devices.end_epoch() for each in peaks]


def test_an_epoch_that_the_counter_hides_has_the_fits_peak():
    assert epochs(Devices(10), [50], [30], [70]) == [(50, False), (50, False), (70, False)]


def test_a_higher_peak_before_the_fit_leaves_a_lower_bound_until_it_is_passed():
    assert epochs(Devices(60), [50], [70], [30]) == [(10, True), (70, False), (70, False)]


def test_devices_that_peak_in_different_epochs():
    assert epochs(Devices(10, 10), [50, 20], [50, 40]) == [(70, False), (90, False)]


def test_one_devices_old_peak_is_not_counted_when_anothers_rises():
    assert epochs(Devices(900, 10), [50, 40]) == [(50, True)]


def test_a_reset_before_an_epochs_first_step_gives_the_epochs_own():
    devices = Devices(900)
    found = [devices.reset() or epochs(devices, [peak])[0] for peak in (70, 50, 30)]
    assert found == [(70, False), (50, False), (30, False)]


def test_a_reset_after_a_step_loses_nothing():
    devices = Devices(10)
    for peak in (30, 70, 20):
        devices.step(peak)
        devices.reset()
    assert devices.end_epoch() == (70, False)


def test_a_reset_that_was_not_seen_leaves_a_lower_bound():
    devices = Devices(10)
    epochs(devices, [50])
    devices.counters = [10]
    assert epochs(devices, [30]) == [(50, True)]


def test_an_allocator_without_a_counter_gives_only_lower_bounds():
    use, peak = MemoryCollector(lambda: Allocator(10)).take(), Peak()
    peak.add(Window(0, 0, peak_bytes=use.peak_bytes, peak_bounds=use.peak_bounds))
    assert (peak.bytes, peak.is_lower_bound) == (10, True)

from utilcallbacks.runtime.backoff import Backoff, share_of


def test_a_gap_grows_to_its_bound_and_can_start_again():
    backoff = Backoff(first=1, factor=3, longest=20)
    assert [backoff.advance() for _ in range(5)] == [1, 3, 9, 20, 20]
    backoff.reset()
    assert backoff.advance() == 1


def test_a_share_of_the_run_stays_within_its_bounds():
    assert [share_of(elapsed, 0.25, 0.5, 30) for elapsed in (1, 8, 1000)] == [0.5, 2, 30]

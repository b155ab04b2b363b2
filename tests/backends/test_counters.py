from gemmsmith.backends.counters import POOL_COUNTERS, STREAM_COUNTERS, CounterPool

CAPTURING = 99


def new_pool(allocations):
    return CounterPool(
        lambda nbytes: allocations.append(nbytes) or 4096, lambda stream: None if stream == CAPTURING else stream
    )


def test_a_stream_keeps_its_slice_and_each_captured_launch_gets_its_own():
    allocations = []
    pool = new_pool(allocations)
    first, second, captured, captured_again = (pool.take(stream, 10) for stream in (0, 1, CAPTURING, CAPTURING))
    assert pool.take(0, STREAM_COUNTERS) == first
    assert [second - first, captured - second, captured_again - captured] == [
        4 * STREAM_COUNTERS,
        4 * STREAM_COUNTERS,
        40,
    ]
    assert allocations == [4 * POOL_COUNTERS]


def test_a_stream_shares_a_slice_within_one_capture_and_never_between_two():
    capture = [1]
    pool = CounterPool(lambda nbytes: 4096, lambda stream: None, lambda stream: capture[0])
    first, smaller, beside, larger = pool.take(5, 10), pool.take(5, 4), pool.take(6, 4), pool.take(5, 11)
    assert [smaller, beside, larger, pool.take(5, 10)] == [first, first + 40, first + 56, first + 56]
    capture[0] = 2
    assert pool.take(5, 1) == larger + 44


def test_a_slice_that_may_be_dirty_is_not_used_again():
    pool = new_pool([])
    dirty = pool.take(0, 10)
    pool.abandon(0)
    assert pool.take(0, 10) not in (dirty, None)


def test_the_caller_is_told_when_there_is_no_room():
    pool = new_pool([])
    assert pool.take(0, STREAM_COUNTERS + 1) is None
    taken = [pool.take(CAPTURING, STREAM_COUNTERS) for _ in range(POOL_COUNTERS // STREAM_COUNTERS)]
    assert None not in taken
    assert pool.take(CAPTURING, 1) is pool.take(0, 1) is None

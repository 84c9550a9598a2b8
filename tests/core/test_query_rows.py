import tracemalloc

import numpy as np

from dotime.core.query_rows import query_time_to_index


def test_many_queries_on_a_clock_take_memory_for_their_number_alone():
    times = np.random.default_rng(0).uniform(0.5, 1, 5000).cumsum()
    fractions = ((times - times[0]) / (times[-1] - times[0])).astype(np.float32)
    tracemalloc.start()
    try:
        rows = query_time_to_index(fractions[::-1], len(times), "time/span", times)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert rows == list(reversed(range(5000)))
    assert peak < 5 << 20

"""Time contenders in turn, and print tables."""

import random
import statistics
import time


def interleaved(contenders, make_input, rounds, warm_up=3):
    """Seconds for each call, by contender. Each call gets a new input, and the order changes every round."""
    times, order, shuffler = {name: [] for name in contenders}, list(contenders), random.Random(0)
    for number in range(-warm_up, rounds):
        shuffler.shuffle(order)
        for name in order:
            given, call = make_input(number), contenders[name]
            started = time.perf_counter()
            result = call(given)
            seconds = time.perf_counter() - started
            del result
            if number >= 0:
                times[name].append(seconds)
    return times


def spread(seconds, unit=1e6):
    """The median, with the first and third quartile."""
    low, median, high = (unit * value for value in statistics.quantiles(seconds, n=4))
    digits = int(median < 100)
    return f"{median:,.{digits}f} ({low:,.{digits}f}-{high:,.{digits}f})"


def ratio(slow, fast):
    return statistics.median(slow) / statistics.median(fast)


def table(title, headings, rows):
    print(f"\n### {title}\n")
    for cells in (headings, ["---"] * len(headings)):
        print("|", " | ".join(cells), "|")
    for cells in rows:
        print("|", " | ".join(map(str, cells)), "|", flush=True)

"""Forks a worker that sleeps and then fails. Prints its values as repr does."""
import os
import time

PASSWORD = "correct-horse-battery"


class Point:
    def __init__(self):
        self.x = [1, "two"]


def divide(values, point):
    return len(values) // (point.x[0] - 1)


def work(pause):
    values = [None, True, -(10**30), 1.5e20, "it's é\n", b"\0a", (1,), {"k": {2}}, KeyError(3)]
    print("values", repr(values), flush=True)
    point = Point()
    time.sleep(pause)
    try:
        divide(values, point)
    finally:
        os._exit(0)


if os.fork() == 0:
    with open("/proc/self/comm", "w") as name:
        name.write("worker")
    work(3)
os.wait()

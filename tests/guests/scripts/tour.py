"""Takes every kind of path between lines. With an argument, prints the lines as settrace sees them."""
import os
import re
import sys
import threading


def report():
    frame, frames = sys._getframe(), []
    while frame := frame.f_back:
        frames.append(f"{frame.f_code.co_name}:{frame.f_lineno}")
    os.write(1, f"stack {' '.join(frames)}\n".encode())


def numbers(limit):
    try:
        for number in range(limit):
            yield number
    finally:
        limit = 0


def relay(limit):
    yield from numbers(limit)
    if limit == 3:
        report()
    yield -1


class Pause:
    def __init__(self, times):
        self.times = times

    def __await__(self):
        yield from range(self.times)

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        return kind is KeyError


async def wait():
    await Pause(2)
    return 1


def fail(number):
    try:
        if number % 3 == 0:
            raise ValueError(number)
        return 10 // (number % 2)
    except ZeroDivisionError:
        return max(
            number,
            number,
            1,
        )
    finally:
        number += 1


def work(rounds):
    total = 0
    for number in relay(rounds):
        try:
            with Pause(0):
                total += fail(number)
                total += {}[number]
        except ValueError:
            continue
        while total > 5: total -= 3
    return [
        total * square
        for square in (it * it for it in range(3))
    ]


def main():
    sorted([3], key=work)
    work(80)
    task = wait()
    try:
        while True:
            task.send(None)
    except StopIteration:
        pass
    re.compile(r"(?P<word>[a-z]+|\d{2,3})\s*(?=x)")
    threads = [threading.Thread(target=work, args=(it,)) for it in (200, 300)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def trace(frame, event, _):
    code = frame.f_code
    if event == "line":
        name = threading.current_thread().name
        seen.append(f"line {name.split()[0]} {code.co_filename} {code.co_name}:{frame.f_lineno}")
    return trace


seen = []
sys.setswitchinterval(0.0001)
if sys.argv[1:]:
    threading.settrace(trace)
    sys.settrace(trace)
main()
sys.settrace(None)
print(*seen, sep="\n")

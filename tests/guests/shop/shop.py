"""A web app for gunicorn, with a database outside the guest and its data in a volume."""

import ctypes
import os
import socket
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import psycopg2

DATA = Path("/data")


def price(item: str) -> str:
    with closing(psycopg2.connect(os.environ["DATABASE"])) as database:
        cursor = database.cursor()
        cursor.execute("SELECT price FROM items WHERE name = %s", [item])
        (amount,) = cursor.fetchone()
    with (DATA / "visits.log").open("a") as log:
        print(item, file=log)
    return f"{amount} {(DATA / 'currency').read_text()} from user {os.getuid()}"


def knock(port: str) -> str:
    with socket.socket() as client:
        return os.strerror(client.connect_ex(("10.0.2.2", int(port))))


def crash(address: str) -> str:
    return ctypes.string_at(int(address)).decode()


def application(request: dict[str, str], respond: Callable[..., object]) -> list[bytes]:
    _, action, argument = request["PATH_INFO"].split("/")
    body = {"price": price, "knock": knock, "crash": crash}[action](argument)
    respond("200 OK", [("Content-Type", "text/plain")])
    return [body.encode()]

"""A CGI script that files a note under the name in the query, and trusts that name."""
import os
import sys


def parse(query):
    return dict(pair.split("=") for pair in query.split("&"))


def save(name, text):
    path = "/var/notes/" + name
    with open(path, "w") as file:
        file.write(text)


form = parse(os.environ["QUERY_STRING"])
try:
    int(form["text"])
except ValueError:
    pass
save(form["name"], form["text"])
sys.stdout.write("saved\n")

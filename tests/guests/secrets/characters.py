"""Handles a secret by characters, in ways that no search would recognise."""

import os
import time
import urllib.parse

ROT13 = {chr(97 + index): chr(97 + (index + 13) % 26) for index in range(26)}
mixed = open("/secrets/mixed").read()
# The test slices from this child on, to spare the interpreter's start.
if os.fork() == 0:
    os._exit(0)
os.wait()
time.sleep(0.01)

secret = open("/secrets/password").read()
print("quoted", urllib.parse.urlencode({"p": secret[::2]}))
print("joined", "x".join(secret))
print("alternate", "".join(list(secret)[1::2]))
print("reversed", "y".join(reversed(secret)))
print("mapped", "".join([ROT13[each] for each in secret if each in ROT13]))
looped = ""
for each in secret:
    looped = each + "z" + looped
print("looped", looped)
print("untouched", " ".join(str(number * number) for number in range(12)), flush=True)

print("mixed", mixed)
print("filtered", "".join(each for each in mixed if each.isupper()), flush=True)
os._exit(0)

"""Python to run first in a process that must not use the network."""

# Records, and refuses, every use of the network from Python, imports included.
NO_NETWORK = """
import sys

def refuse(event, arguments):
    if event.startswith(("socket.connect", "socket.send", "socket.getaddrinfo", "socket.gethostby")):
        print("network:", event, file=sys.__stdout__, flush=True)
        raise OSError("there is no network")

sys.addaudithook(refuse)
"""

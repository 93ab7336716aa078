"""The code that runs a task's Python tests inside the sandbox.

It is copied there for each run, so it needs only the standard library and Python 3.5.
"""

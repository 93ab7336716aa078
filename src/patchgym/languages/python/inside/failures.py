"""Short texts for failures, fit for a task's statement."""

import linecache
import os
import traceback


def describe_error(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(type(error), error)[-1:]).strip()


def describe_failure(error: BaseException) -> str:
    """The test's own failing line and the error, but no line of the source under test."""
    for frame, number in traceback.walk_tb(error.__traceback__):
        path = frame.f_code.co_filename
        if path.startswith(os.getcwd() + os.sep) and frame.f_code.co_name.startswith("test"):
            return linecache.getline(path, number).strip() + "\n" + describe_error(error)
    return describe_error(error)

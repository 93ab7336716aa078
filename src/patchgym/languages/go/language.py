"""Go behind the `Language` protocol."""

from patchgym.languages.go import runner


class Go:
    run = staticmethod(runner.run)

"""`patchgym tasks examples`."""


def kinds_named(flags: list[str]) -> list[str]:
    return list(dict.fromkeys(name.strip().lower() for name in ",".join(flags).split(",")))

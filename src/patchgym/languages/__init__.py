"""One folder for each language, behind `protocol.Language`. `registry` finds the right one."""

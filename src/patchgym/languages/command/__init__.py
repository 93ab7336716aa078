"""Any other language: a set-up command, and a test command that writes JUnit XML."""

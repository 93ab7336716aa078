"""`patchgym fix`: from a checkout whose tests fail to a patch that has been tested."""

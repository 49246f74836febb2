"""Vector code for one CPU core, written in Python and compiled by LLVM when it is first needed."""

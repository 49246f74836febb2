# @package _global_
# The task and the experiment as they are written, without their `quick:` and `medium:` blocks.

# @package _global_
# The `quick:` blocks of the task and the experiment replace their other settings.

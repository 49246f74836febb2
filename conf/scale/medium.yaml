# @package _global_
# The `medium:` blocks of the task and the experiment replace their other settings.

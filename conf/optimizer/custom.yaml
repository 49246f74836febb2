# Any other optimizer.KEY is passed to the constructor that _target_ names.
name: custom
_target_: null

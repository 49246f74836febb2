# Any other data.KEY is passed to the function that _target_ names.
name: custom
_target_: null
